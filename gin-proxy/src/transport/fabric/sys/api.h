/* The functions that libfabric exports, as one table. Its other calls go through each object's own. scripts/bindings reads this. */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#define ENTRY(name) __typeof__(name) *name

struct warpwire_fabric_api {
    ENTRY(fi_version);
    ENTRY(fi_getinfo);
    ENTRY(fi_dupinfo);
    ENTRY(fi_freeinfo);
    ENTRY(fi_fabric);
    ENTRY(fi_strerror);
};
