//! Names of types and hashes of values, which ranks compare to check that they agree.

use std::hash::{Hash, Hasher};

/// Returns the name of `T` without the names of crates, since the ranks of a job can be different programs.
pub fn element_name<T>() -> String {
    let in_path = |letter: char| letter.is_alphanumeric() || matches!(letter, '_' | ':');
    let pieces = std::any::type_name::<T>().split_inclusive(|letter| !in_path(letter));
    pieces.map(|piece| piece.split_once("::").map_or(piece, |(_, rest)| rest)).collect()
}

/// Returns a 64-bit hash of `value` that is the same on every rank.
pub fn digest(value: impl Hash) -> u64 {
    struct Blake(blake3::Hasher);

    impl Hasher for Blake {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        fn finish(&self) -> u64 {
            bytemuck::pod_read_unaligned(&self.0.finalize().as_bytes()[..8])
        }
    }

    let mut hasher = Blake(blake3::Hasher::new());
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Row<T>(T);

    #[test]
    fn a_name_keeps_all_but_its_crates() {
        assert_eq!(element_name::<[f32; 2]>(), "[f32; 2]");
        assert_eq!(
            element_name::<Row<[warpwire_device::Bf16; 2]>>(),
            "identity::tests::Row<[float::Bf16; 2]>"
        );
    }
}
