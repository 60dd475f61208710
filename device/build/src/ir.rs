//! Adapts rustc's LLVM IR for another compiler to link, such as Triton.
//!
//! It is kept as text. Triton 3.6 has an LLVM from before rustc's, which cannot read bitcode that has one attribute
//! too many.

/// What that LLVM lacks.
const NEW_ATTRIBUTE: &str = " nocreateundeforpoison";
/// The barriers that it lacks, with their results in IR and in PTX, and the constraint for those.
const NEW_BARRIERS: [[&str; 4]; 2] = [["and", "i1", "pred", "b"], ["popc", "i32", "u32", "r"]];

/// The other compiler optimises the code again, without our flags. So every function is marked as convergent, which
/// keeps one that holds a barrier from being copied into two branches. None names a GPU, so that any can inline it.
pub(crate) fn portable(ir: &str) -> String {
    let mut module = String::with_capacity(ir.len());
    for line in ir.lines().filter(|line| !is_new_barrier(line)) {
        match line.split_once(" \"target-cpu\"=") {
            Some((own, _)) if line.starts_with("attributes #") => {
                module += &format!("{own} convergent }}")
            }
            _ => module += line,
        }
        module.push('\n');
    }
    for [name, result, ptx, constraint] in NEW_BARRIERS {
        module += &format!(
            "define internal {result} @warpwire.barrier.{name}(i32 %id, i1 %vote) alwaysinline convergent nounwind {{\n  \
             %all = call {result} asm sideeffect \"barrier.red.{name}.{ptx} $0, 0, $1;\", \
             \"={constraint},b,~{{memory}}\"(i1 %vote) convergent nounwind\n  ret {result} %all\n}}\n"
        );
        module = module.replace(&intrinsic(name), &format!("@warpwire.barrier.{name}("));
    }
    module.replace(NEW_ATTRIBUTE, "")
}

fn intrinsic(name: &str) -> String {
    format!("@llvm.nvvm.barrier.cta.red.{name}.all(")
}

fn is_new_barrier(line: &str) -> bool {
    line.starts_with("declare ")
        && NEW_BARRIERS.iter().any(|[name, ..]| line.contains(&intrinsic(name)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn functions_become_convergent_and_nothing_new_stays() {
        let module = super::portable(
            "  %1 = call i1 @llvm.nvvm.barrier.cta.red.and.all(i32 0, i1 %0)\n\
             declare i1 @llvm.nvvm.barrier.cta.red.and.all(i32, i1) #2\n\
             attributes #0 = { noinline \"target-cpu\"=\"sm_80\" \"target-features\"=\"+ptx82\" }\n\
             attributes #1 = { nocallback nocreateundeforpoison nofree }\n",
        );
        let start = "  %1 = call i1 @warpwire.barrier.and(i32 0, i1 %0)\n\
                     attributes #0 = { noinline convergent }\n\
                     attributes #1 = { nocallback nofree }\n\
                     define internal i1 @warpwire.barrier.and(";
        assert!(module.starts_with(start), "{module}");
    }
}
