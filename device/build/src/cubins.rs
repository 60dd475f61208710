//! Assembles PTX into cubins with NVIDIA's `ptxas`.

use std::collections::BTreeSet;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::plan::Plan;
use crate::{Error, Image, Result, at, ptx};

/// A cubin runs on the later GPUs of its major version too: sm_80 on an L40S, and sm_100 on a B300.
const USUAL: [u32; 4] = [80, 90, 100, 120];
/// In the order of `warpwire_simt::Routes`.
const ROUTES: [&str; 3] = ["direct", "proxy", "gdaki"];

/// What a cubin holds: one variant of each kernel, for one architecture.
#[derive(Clone, Copy)]
pub(crate) struct Cubin {
    pub(crate) sm: u32,
    pub(crate) routes: usize,
    /// That of its assembler's toolkit. An older driver cannot load it.
    pub(crate) cuda_major: u32,
}

struct Ptxas {
    program: PathBuf,
    version: String,
    help: String,
}

/// The cubins that `WARPWIRE_CUBINS` asks for. Only those that `cache` lacks are assembled.
pub(crate) fn assemble(plan: &Plan, modules: &[Image], cache: &Path) -> Result<Vec<Image>> {
    let named = parse(plan.get("WARPWIRE_CUBINS"))?;
    let (insist, wanted) = (named.is_some(), named.unwrap_or(USUAL.into()));
    let lacking = |why: String| if insist { Err(Error::Assemble(why)) } else { Ok(()) };
    let Some(ptxas) = Ptxas::find(plan.get("CUDA_HOME")) else {
        let why = "ptxas is not on the PATH, in $CUDA_HOME/bin or in /usr/local/cuda/bin";
        return wanted.first().map_or(Ok(()), |_| lacking(why.into())).map(|()| Vec::new());
    };

    let (mut jobs, mut current) = (Vec::new(), Vec::new());
    for (index, module) in modules.iter().enumerate() {
        let text = fs::read_to_string(&module.file).map_err(at(&module.file))?;
        let mut hasher = DefaultHasher::new();
        (&text, &ptxas.version).hash(&mut hasher);
        let stem = format!("{:016x}", hasher.finish());
        let next = modules.get(index + 1).map_or(u32::MAX, |next| next.arch.number());
        for &sm in wanted.iter().filter(|sm| (module.arch.number()..next).contains(sm)) {
            if !ptxas.help.contains(&format!("'sm_{sm}'")) {
                lacking(format!("{} does not know sm_{sm}", ptxas.program.display()))?;
                continue;
            }
            for (routes, name) in ROUTES.iter().enumerate() {
                let entries =
                    ptx::entries(&text).filter(|one| one.rsplit('_').next() == Some(name));
                let cubin = Some(Cubin { sm, routes, cuda_major: ptxas.cuda_major() });
                let file = cache.join(format!("{stem}.sm_{sm}.{name}"));
                let entries = Vec::from_iter(entries).join(",");
                jobs.push((module, sm, entries, Image { file, arch: module.arch, cubin }));
            }
        }
        current.push(stem);
    }
    for old in fs::read_dir(cache).map_err(at(cache))?.flatten().map(|entry| entry.path()) {
        if !current.iter().any(|stem| old.file_prefix() == Some(stem.as_ref())) {
            fs::remove_file(&old).map_err(at(&old))?;
        }
    }

    jobs.retain(|(_, _, entries, _)| !entries.is_empty());
    let outcomes =
        plan.in_parallel(&jobs, |(module, sm, entries, cubin)| match cubin.file.exists() {
            true => Ok(()),
            false => ptxas.run(&module.file, *sm, entries, &cubin.file),
        });
    let mut cubins = Vec::new();
    for ((.., cubin), outcome) in jobs.into_iter().zip(outcomes) {
        match outcome {
            Ok(()) => cubins.push(cubin),
            // A kernel may have inline PTX that only some GPUs know, and still serves those.
            Err(why) => lacking(why.clone()).map(|()| eprintln!("warning: {why}"))?,
        }
    }
    Ok(cubins)
}

/// The architectures that were named, or `None` for those that this machine can make.
pub(crate) fn parse(list: &str) -> Result<Option<Vec<u32>>> {
    let number = |name: &str| name.trim().strip_prefix("sm_")?.parse().ok().filter(|sm| *sm >= 80);
    match list.trim() {
        "" | "auto" => Ok(None),
        "none" => Ok(Some(Vec::new())),
        _ => match list.split(',').map(number).collect::<Option<BTreeSet<u32>>>() {
            Some(numbers) => Ok(Some(Vec::from_iter(numbers))),
            None => Err(Error::Cubins(list.to_owned())),
        },
    }
}

impl Ptxas {
    fn find(cuda_home: &str) -> Option<Self> {
        let homes = [cuda_home, "/usr/local/cuda"].into_iter().filter(|home| !home.is_empty());
        let mut places =
            ["ptxas".into()].into_iter().chain(homes.map(|home| Path::new(home).join("bin/ptxas")));
        places.find_map(|program: PathBuf| {
            let ask = |flag| {
                String::from_utf8(Command::new(&program).arg(flag).output().ok()?.stdout).ok()
            };
            Some(Self { version: ask("--version")?, help: ask("--help")?, program })
        })
    }

    fn cuda_major(&self) -> u32 {
        let release =
            self.version.split_once("release ").and_then(|(_, rest)| rest.split_once('.'));
        release.and_then(|(major, _)| major.parse().ok()).unwrap_or(0)
    }

    /// An interrupted build leaves no part of a cubin under its name.
    fn run(
        &self,
        ptx: &Path,
        sm: u32,
        entries: &str,
        cubin: &Path,
    ) -> std::result::Result<(), String> {
        let (mut command, part) = (Command::new(&self.program), cubin.with_added_extension("part"));
        command.args(["--gpu-name", &format!("sm_{sm}"), "--entry", entries, "--output-file"]);
        let output = command.arg(&part).arg(ptx).output().map_err(|cause| cause.to_string())?;
        if !output.status.success() {
            let log = String::from_utf8_lossy(&output.stderr);
            let first = log.lines().next().unwrap_or_default();
            return Err(format!("ptxas made no cubin for sm_{sm} ({}): {first}", output.status));
        }
        fs::rename(part, cubin).map_err(|cause| format!("{}: {cause}", cubin.display()))
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn a_list_names_architectures_from_sm_80_on() {
        assert_eq!(parse(" sm_90, sm_89,sm_90").unwrap(), Some(vec![89, 90]));
        assert_eq!((parse("auto").unwrap(), parse("none").unwrap()), (None, Some(vec![])));
        for wrong in ["90", "sm_75", "sm_90a", "sm_90,"] {
            assert!(parse(wrong).unwrap_err().to_string().contains(&format!("`{wrong}`")));
        }
    }
}
