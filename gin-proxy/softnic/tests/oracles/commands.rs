//! Every field of a DEVX command, as the set-up writes it and as the software NIC reads it.
//!
//! The header declares a byte for each bit, so `offsetof` and `sizeof` count bits.

use warpwire_rdma::devx::fields;
use warpwire_softnic::{CONSTANTS, LAYOUTS};

use crate::{assert_values, evaluate, kernel_constant, kernel_header};

const PRELUDE: &str = "
#include <linux/types.h>
typedef unsigned char u8;
#define BIT(n) (1ul << (n))
#define BIT_ULL(n) (1ull << (n))
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
#include <linux/mlx5/mlx5_ifc.h>";

/// What the kernel leaves reserved: structure, field, offset and width. These are from
/// `include/host/mlx5_prm.h` and `mlx5_ifc.h` of NVIDIA's gpunetio, at commit 467c76a.
const GPUNETIO: [(&str, &str, usize, usize); 4] = [
    ("cqc", "dbr_umem_id", 0x20, 32),
    ("create_cq_in", "cq_umem_offset", 0x280, 64),
    ("create_cq_in", "cq_umem_id", 0x2c0, 32),
    ("qpc", "dbr_umem_id", 0x720, 32),
];

fn size(structure: &str) -> String {
    format!("sizeof(struct mlx5_ifc_{structure}_bits)")
}

/// A field's offset and width.
fn place(structure: &str, path: &str) -> [String; 2] {
    let name = format!("struct mlx5_ifc_{structure}_bits");
    [format!("offsetof({name}, {path})"), format!("sizeof((({name} *)0)->{path})")]
}

#[test]
fn the_set_up_has_the_kernels_fields() {
    let places = fields::NAMED.iter().flat_map(|field| {
        place(field.command, field.path).into_iter().zip([field.offset, field.width])
    });
    let sizes = fields::NAMED.iter().map(|field| {
        let answer = field.command.ends_with("_out");
        (size(field.command), 8 * if answer { fields::ANSWER_BYTES } else { fields::COMMAND_BYTES })
    });
    assert_values(PRELUDE, places.chain(sizes));
}

#[test]
fn the_software_nic_has_the_kernels_fields_and_constants() {
    let mut expected = Vec::new();
    let mut reserved = Vec::new();
    for layout in LAYOUTS {
        expected.push((size(layout.name), layout.bits));
        for field in layout.fields {
            let ours = (layout.name, field.name, field.offset, field.width);
            if GPUNETIO.contains(&ours) {
                reserved.push(ours);
            } else {
                expected.extend(
                    place(layout.name, field.name).into_iter().zip([field.offset, field.width]),
                );
            }
        }
    }
    assert_eq!(reserved.len(), GPUNETIO.len());
    let constant =
        |(name, value): &(&str, u32)| (kernel_constant(&format!("MLX5_{name}")), *value as usize);
    assert_values(PRELUDE, expected.into_iter().chain(CONSTANTS.iter().map(constant)));
}

#[test]
fn the_set_up_has_gpunetios_umem_fields() {
    assert_eq!(fields::RESERVED.len(), GPUNETIO.len());
    let expected = fields::RESERVED.iter().map(|field| {
        let (outer, name) = field.path.split_once('.').unwrap_or(("opcode", field.path));
        let structure = match outer {
            "opcode" => field.command,
            "cq_context" => "cqc",
            other => other,
        };
        let theirs = GPUNETIO.iter().find(|theirs| (theirs.0, theirs.1) == (structure, name));
        let (.., offset, width) = theirs.expect(field.path);
        assert_eq!(field.width, *width, "{}", field.path);
        let [start, _] = place(field.command, outer);
        (format!("{start} + {offset}"), field.offset)
    });
    assert_values(PRELUDE, expected);
}

#[test]
fn the_kernel_puts_nothing_else_where_gpunetio_has_its_umem_fields() {
    let header = kernel_header("mlx5_ifc.h");
    for (structure, name, offset, width) in GPUNETIO {
        let (_, body) = header.split_once(&format!("struct mlx5_ifc_{structure}_bits {{")).unwrap();
        let words = body.split("\n};").next().unwrap().split([' ', '\t', '[']);
        // A later kernel may come to name it.
        let free = words.filter(|word| word.starts_with("reserved_at_") || *word == name);
        let places: Vec<_> = free.flat_map(|word| place(structure, word)).collect();
        let gaps = evaluate(PRELUDE, &places);
        let inside =
            |[start, bits]: &[usize; 2]| *start <= offset && offset + width <= start + bits;
        assert!(gaps.as_chunks().0.iter().any(inside), "{structure}.{name}");
    }
}
