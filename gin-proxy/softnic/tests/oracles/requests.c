/* For each case on stdin, writes what rdma-core's header makes of it. */
#include <infiniband/mlx5dv.h>
#include <stdio.h>
#include <string.h>

struct input {
    uint64_t position, local, remote, addend;
    uint32_t qpn, lkey, rkey, bytes, inline_bytes, depth, syndromes;
    uint8_t payload[28];
};

struct output {
    /* NOP, write, inline write, read, fetch-add and DUMP. */
    uint8_t requests[7][MLX5_SEND_WQE_BB];
    /* A success, a requester's error, a responder's error and an invalid entry. */
    struct mlx5_cqe64 completions[4];
    uint8_t doorbell[8];
    __be32 record[2];
};

static void control(void *slot, const struct input *in, int opcode, int fence, void *end) {
    int segments = ((char *)end - (char *)slot + 15) / 16;
    mlx5dv_set_ctrl_seg(slot, in->position, opcode, 0, in->qpn, MLX5_WQE_CTRL_CQ_UPDATE | fence, segments, 0, 0);
}

static void *after_control(void *slot) { return (struct mlx5_wqe_ctrl_seg *)slot + 1; }

static void *remote(void *slot, const struct input *in) {
    struct mlx5_wqe_raddr_seg *segment = after_control(slot);
    segment->raddr = htobe64(in->remote);
    segment->rkey = htobe32(in->rkey);
    return segment + 1;
}

static void *data(struct mlx5_wqe_data_seg *segment, const struct input *in, uint32_t bytes) {
    mlx5dv_set_data_seg(segment, bytes, in->lkey, in->local);
    return segment + 1;
}

static void *payload(struct mlx5_wqe_inl_data_seg *segment, const struct input *in) {
    segment->byte_count = htobe32(in->inline_bytes | MLX5_INLINE_SEG);
    return (char *)memcpy(segment + 1, in->payload, in->inline_bytes) + in->inline_bytes;
}

static void *addend(struct mlx5_wqe_atomic_seg *segment, const struct input *in) {
    segment->swap_add = htobe64(in->addend);
    return segment + 1;
}

static void *comparand(struct mlx5_wqe_atomic_seg *segment, const struct input *in) {
    segment->compare = htobe64(~in->position);
    return addend(segment, in);
}

static void complete(struct mlx5_cqe64 *entry, const struct input *in, int opcode) {
    struct mlx5_err_cqe *error = (void *)entry;
    memset(entry, 0xa5, sizeof *entry);
    error->syndrome = in->syndromes;
    error->vendor_err_synd = in->syndromes >> 8;
    entry->wqe_counter = htobe16(in->position);
    entry->op_own = opcode << 4;
    mlx5dv_set_cqe_owner(entry, in->position / in->depth % 2);
    if (mlx5dv_get_cqe_opcode(entry) != opcode) __builtin_trap();
}

int main(void) {
    struct input in;
    while (fread(&in, sizeof in, 1, stdin) == 1) {
        struct output out = {0};
        uint8_t(*slot)[MLX5_SEND_WQE_BB] = out.requests;
        control(slot[0], &in, MLX5_OPCODE_NOP, 0, after_control(slot[0]));
        control(slot[1], &in, MLX5_OPCODE_RDMA_WRITE, 0, data(remote(slot[1], &in), &in, in.bytes));
        control(slot[2], &in, MLX5_OPCODE_RDMA_WRITE, 0, payload(remote(slot[2], &in), &in));
        control(slot[3], &in, MLX5_OPCODE_RDMA_READ, 0, data(remote(slot[3], &in), &in, in.bytes));
        control(slot[4], &in, MLX5_OPCODE_ATOMIC_FA, 0, data(addend(remote(slot[4], &in), &in), &in, 8));
        /* The test defines these two, from the kernel's headers. */
        control(slot[5], &in, OPCODE_DUMP, FENCE_MODE, data(after_control(slot[5]), &in, 1));
        control(slot[6], &in, MLX5_OPCODE_ATOMIC_CS, 0, data(comparand(remote(slot[6], &in), &in), &in, 8));

        int opcodes[] = {MLX5_CQE_REQ, MLX5_CQE_REQ_ERR, MLX5_CQE_RESP_ERR, MLX5_CQE_INVALID};
        for (int i = 0; i < 4; i++) complete(&out.completions[i], &in, opcodes[i]);

        struct mlx5_wqe_ctrl_seg bare = {0};
        mlx5dv_set_ctrl_seg(&bare, in.position, 0, 0, in.qpn, 0, 0, 0, 0);
        memcpy(out.doorbell, &bare, sizeof out.doorbell);
        out.record[MLX5_SND_DBR] = htobe32(in.position & 0xffff);
        if (fwrite(&out, sizeof out, 1, stdout) != 1) return 1;
    }
    return 0;
}
