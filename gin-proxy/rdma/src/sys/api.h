/* The functions that warpwire calls, as one table. scripts/bindings reads this. */
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#define ENTRY(name) __typeof__(name) *name

struct warpwire_api {
    ENTRY(ibv_get_device_list);
    ENTRY(ibv_free_device_list);
    ENTRY(ibv_get_device_name);
    ENTRY(ibv_open_device);
    ENTRY(ibv_close_device);
    ENTRY(ibv_query_device);
    ENTRY(ibv_query_port);
    ENTRY(_ibv_query_gid_ex);
    ENTRY(ibv_query_pkey);
    ENTRY(ibv_get_async_event);
    ENTRY(ibv_ack_async_event);
    ENTRY(ibv_alloc_pd);
    ENTRY(ibv_dealloc_pd);
    ENTRY(ibv_reg_mr_iova2);
    ENTRY(ibv_reg_dmabuf_mr);
    ENTRY(ibv_dereg_mr);
    ENTRY(ibv_create_cq);
    ENTRY(ibv_destroy_cq);
    ENTRY(ibv_create_qp);
    ENTRY(ibv_modify_qp);
    ENTRY(ibv_query_qp);
    ENTRY(ibv_destroy_qp);
    ENTRY(ibv_create_ah);
    ENTRY(ibv_destroy_ah);
    ENTRY(mlx5dv_is_supported);
    ENTRY(mlx5dv_open_device);
    ENTRY(mlx5dv_create_qp);
    ENTRY(mlx5dv_init_obj);
    ENTRY(mlx5dv_devx_obj_create);
    ENTRY(mlx5dv_devx_obj_modify);
    ENTRY(mlx5dv_devx_obj_destroy);
    ENTRY(mlx5dv_devx_umem_reg_ex);
    ENTRY(mlx5dv_devx_umem_dereg);
    ENTRY(mlx5dv_devx_alloc_uar);
    ENTRY(mlx5dv_devx_free_uar);
    ENTRY(mlx5dv_devx_query_eqn);
};
