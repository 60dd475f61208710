# Defines the target warpwire::warpwire.
if(NOT TARGET warpwire::warpwire)
  get_filename_component(_warpwire_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(warpwire::warpwire SHARED IMPORTED)
  set_target_properties(warpwire::warpwire PROPERTIES
    IMPORTED_LOCATION "${_warpwire_prefix}/lib/libwarpwire.so.0"
    IMPORTED_SONAME "libwarpwire.so.0"
    INTERFACE_INCLUDE_DIRECTORIES "${_warpwire_prefix}/include")
  unset(_warpwire_prefix)
endif()
