//! Work requests, completions and doorbells, as kernels write and read them.

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use warpwire_abi::mlx5::{self, Keyed, Request, Syndrome, Tail};
use warpwire_rdma::sys::*;

use crate::{assert_values, evaluate, kernel_constant, run};

const HEADER: &str = "#include <infiniband/mlx5dv.h>";

/// As in `requests.c`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct Input {
    position: u64,
    local: u64,
    remote: u64,
    addend: u64,
    qpn: u32,
    lkey: u32,
    rkey: u32,
    bytes: u32,
    inline_bytes: u32,
    depth: u32,
    syndromes: u32,
    payload: [u8; 28],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Output {
    requests: [[u8; 64]; 7],
    completions: [[u8; 64]; 4],
    doorbell: [u8; 8],
    record: [u8; 8],
}

/// Random ones, with every inline length and depth, and half of them beside a wrap of the counter.
fn cases() -> Vec<(Input, Output)> {
    let mut random = fastrand::Rng::with_seed(4);
    let input = |index: u32| {
        let (mut payload, inline_bytes) = ([0; 28], index % mlx5::MAX_INLINE_BYTES + 1);
        random.fill(&mut payload[..inline_bytes as usize]);
        let wrap = (1_u64 << [16, 17, 32, 63][random.usize(..4)]) - 2 + random.u64(..4);
        Input {
            position: if random.bool() { wrap } else { random.u64(1 << 16..1 << 63) },
            local: random.u64(..),
            remote: random.u64(..),
            addend: random.u64(..),
            qpn: random.u32(..1 << 24),
            lkey: random.u32(..),
            rkey: random.u32(..),
            bytes: [1, mlx5::MAX_MESSAGE_BYTES as u32, random.u32(1..1 << 30)][index as usize % 3],
            inline_bytes,
            depth: mlx5::MAX_DEPTH >> (index % 16),
            syndromes: random.u32(..1 << 16),
            payload,
        }
    };
    let inputs: Vec<_> = (0..2000).map(input).collect();
    let [dump, fence] = ["MLX5_OPCODE_DUMP", "MLX5_FENCE_MODE_FENCE"].map(kernel_constant);
    let source = include_str!("requests.c");
    let source = format!("#define OPCODE_DUMP {dump}\n#define FENCE_MODE {fence}\n{source}");
    let output = run(&source, bytemuck::cast_slice(&inputs));
    assert_eq!(output.len(), inputs.len() * size_of::<Output>());
    inputs.into_iter().zip(output.chunks(size_of::<Output>()).map(pod_read_unaligned)).collect()
}

#[test]
fn requests_and_doorbells_are_rdma_cores_byte_for_byte() {
    for (case, theirs) in cases() {
        let local = Keyed { address: case.local, key: case.lkey };
        let remote = Keyed { address: case.remote, key: case.rkey };
        let ours = [
            Request::nop(),
            Request::write(remote, local, case.bytes),
            Request::inline_write(remote, bytemuck::cast(case.payload), case.inline_bytes),
            Request::read(local, remote, case.bytes),
            Request::fetch_add(remote, case.addend, local),
            Request::dump(local),
            Request::compare_swap(remote, !case.position, case.addend, local),
        ];
        for (ours, theirs) in ours.into_iter().zip(theirs.requests) {
            assert_eq!(bytes_of(&ours.at(case.qpn, case.position)), theirs, "{case:x?}");
        }
        assert_eq!(mlx5::doorbell(case.qpn, case.position).to_ne_bytes(), theirs.doorbell);
        let mut record = [0; 8];
        record[mlx5::SEND_RECORD as usize..][..4]
            .copy_from_slice(bytes_of(&mlx5::record(case.position)));
        assert_eq!(record, theirs.record);
    }
}

#[test]
fn completions_are_read_as_rdma_core_lays_them_out() {
    let word = |entry: &[u8; 64], offset: u64| pod_read_unaligned(&entry[offset as usize..][..4]);
    for (Input { position, depth, syndromes, .. }, theirs) in cases() {
        let tails = theirs.completions.map(|entry| Tail(word(&entry, Tail::OFFSET)));
        let outcomes = |position| tails.map(|tail| tail.outcome(position, depth));
        assert_eq!(outcomes(position), [Some(true), Some(false), Some(false), None]);
        for laps in [u64::from(depth), u64::from(depth).wrapping_neg()] {
            assert_eq!(outcomes(position.wrapping_add(laps)), [None; 4]);
        }
        assert_eq!(Tail(u32::from_ne_bytes([Tail::FILL; 4])).outcome(position, depth), None);
        let error = word(&theirs.completions[1], Syndrome::OFFSET);
        assert_eq!(Syndrome::decode(error), Syndrome(syndromes as u16));
    }
}

#[test]
fn each_syndrome_has_its_words() {
    let meanings = [
        ("LOCAL_LENGTH", "local length"),
        ("LOCAL_QP_OP", "malformed"),
        ("LOCAL_PROT", "local protection"),
        ("WR_FLUSH", "flushed"),
        ("MW_BIND", "memory window"),
        ("BAD_RESP", "bad response"),
        ("LOCAL_ACCESS", "local access"),
        ("REMOTE_INVAL_REQ", "invalid"),
        ("REMOTE_ACCESS", "remote access"),
        ("REMOTE_OP", "remote operation"),
        ("TRANSPORT_RETRY_EXC", "all retries"),
        ("RNR_RETRY_EXC", "never ready"),
        ("REMOTE_ABORTED", "remote abort"),
    ];
    let names = meanings.map(|(name, _)| format!("MLX5_CQE_SYNDROME_{name}_ERR"));
    for ((name, words), code) in meanings.into_iter().zip(evaluate(HEADER, &names)) {
        let syndrome = Syndrome(0xab00 | code as u16);
        assert!(syndrome.to_string().contains(words), "{name}: {syndrome}");
        assert_eq!(syndrome.is_silence(), name == "TRANSPORT_RETRY_EXC");
    }
}

/// The bindings are committed without bindgen's own layout tests.
#[test]
fn the_bindings_have_the_headers_sizes() {
    macro_rules! sizes {
        ($($name:ident)*) => { [$((format!("sizeof(struct {})", stringify!($name)), size_of::<$name>())),*] };
    }
    let sizes = sizes!(
        ibv_device ibv_context ibv_device_attr ibv_port_attr ibv_gid_entry ibv_mr ibv_cq ibv_qp
        ibv_qp_init_attr ibv_qp_attr ibv_ah_attr ibv_send_wr ibv_sge ibv_wc mlx5dv_obj mlx5dv_pd
        mlx5dv_ah mlx5_wqe_av mlx5dv_context_attr mlx5dv_devx_umem_in mlx5dv_devx_uar
    );
    assert_values(HEADER, sizes);
}
