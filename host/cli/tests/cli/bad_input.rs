//! Bad input gives a message that names the cause, a non-zero exit, and no output.

use std::fs;

use safetensors::Dtype;

use crate::layer::Layer;
use crate::process::{Folder, Running, run};

const SMALL: &str = "moe --experts 4 --tokens 2 --hidden 8";

/// The job fails, and leaves the folder and an older output as they were.
#[track_caller]
fn refuses(folder: &Folder, job: &str, causes: &[&str]) {
    folder.write("out", b"older");
    let before = folder.names();
    folder.run(&format!("{job} --output out")).fails(causes);
    assert_eq!(folder.names(), before);
    assert_eq!(folder.read("out"), b"older");
}

#[track_caller]
fn refuses_layer(folder: &Folder, spoil: impl FnOnce(&mut Layer), causes: &[&str]) {
    let mut layer = Layer::random(6, 8, 2, 4);
    spoil(&mut layer);
    folder.write("in", &layer.bytes());
    refuses(folder, "moe --experts 4 --ranks 2 --input in", causes);
}

#[test]
fn files_that_are_no_input() {
    let folder = Folder::new();
    let job = |input| format!("moe --experts 32 --input {input}");
    refuses(&folder, &job("absent"), &["absent", "No such file"]);
    refuses(&folder, &job("."), &["directory"]);
    refuses(&folder, &job("/dev/null"), &["not a regular file"]);
    let sample = folder.read("sample");
    for length in [0, 5, 100, 1000, sample.len() - 1] {
        folder.write("short", &sample[..length]);
        refuses(&folder, &job("short"), &["short", "truncated"]);
    }
    folder.write("text", b"this is some other kind of file");
    refuses(&folder, &job("text"), &["not a safetensors file"]);
}

#[test]
fn tensors_that_are_missing_or_misshapen() {
    let folder = Folder::new();
    for (name, dtype) in [("x", Dtype::I32), ("topk_idx", Dtype::F32), ("topk_weights", Dtype::I64)]
    {
        let quoted = format!("`{name}`");
        refuses_layer(&folder, |layer| drop(layer.0.remove(name)), &["no tensor", &quoted]);
        let causes = [&quoted, "dtype", &dtype.to_string()];
        refuses_layer(&folder, |layer| layer.tensor(name).dtype = dtype, &causes);
        refuses_layer(&folder, |layer| layer.tensor(name).shape.push(1), &[&quoted, "shape"]);
        let transpose = |layer: &mut Layer| layer.tensor(name).shape.reverse();
        refuses_layer(&folder, transpose, &[&quoted, "disagree"]);
    }
    refuses_layer(&folder, |layer| *layer = Layer::random(6, 0, 2, 4), &["`x`", "[6, 0]"]);
    refuses_layer(&folder, |layer| *layer = Layer::random(6, 8, 0, 4), &["`topk_idx`", "[6, 0]"]);
    refuses_layer(&folder, |layer| *layer = Layer::random(6, 8, 33, 4), &["topk is 33"]);
}

#[test]
fn values_out_of_range() {
    let folder = Folder::new();
    for id in [4.0, -2.0, 4_294_967_296.0] {
        let causes = ["token 5", &format!("expert {id}"), "out of range"];
        refuses_layer(&folder, |layer| layer.tensor("topk_idx").values[11] = id, &causes);
    }
    for value in [f64::NAN, f64::INFINITY] {
        let causes = ["`x`", "not finite", "token 1"];
        refuses_layer(&folder, |layer| layer.tensor("x").values[9] = value, &causes);
        let causes = ["`topk_weights`", "not finite", "token 4"];
        refuses_layer(&folder, |layer| layer.tensor("topk_weights").values[9] = value, &causes);
    }
    // Only rank 1 finds this, after the kernels have run.
    let overflow = |layer: &mut Layer| {
        layer.tensor("x").values[40] = 3e38;
        layer.tensor("topk_idx").values[10] = 3.0;
    };
    refuses_layer(&folder, overflow, &["token 5", "overflow"]);
    refuses(&folder, "run -n 2 -- $BIN moe --experts 4 --input in", &["token 5", "overflow"]);
    refuses(&folder, "run -n 3 -- $BIN moe --experts 31 --input sample", &["expert 31"]);
}

#[test]
fn arguments_that_make_no_job() {
    let folder = Folder::new();
    for (flags, causes) in [
        ("--experts 0", &["--experts", "0"][..]),
        ("--experts 65537", &["--experts", "65536"]),
        ("--tokens 4", &["--experts"]),
        ("--experts 4 --ranks 0", &["--ranks", "0"]),
        ("--experts 4 --ranks 5000", &["--ranks", "4096"]),
        ("--experts 4 --iters 0", &["--iters", "0"]),
        ("--experts 4 --hidden 0", &["--hidden", "0"]),
        ("--experts 4 --topk 0", &["--topk", "0"]),
        ("--experts 4 --topk 5", &["--topk is 5", "4 experts"]),
        ("--experts 4 --sms 2", &["--sms", "prefill"]),
        ("--experts 4 --hosts 2", &["2 hosts"]),
        ("--experts 32 --input sample --tokens 4", &["--input", "--tokens"]),
    ] {
        refuses(&folder, &format!("moe {flags}"), causes);
    }
}

#[test]
fn absurd_sizes() {
    let folder = Folder::new();
    for flags in [
        "--tokens 1000000000000",
        "--tokens 18446744073709551615",
        "--tokens 18446744073709551615 --ranks 2",
        "--tokens 1000000 --hidden 16000000",
    ] {
        refuses(&folder, &format!("moe --experts 8 {flags}"), &["memory"]);
    }
    refuses(&folder, "moe --experts 99999999999", &["--experts"]);
    refuses_layer(&folder, |layer| *layer = Layer::random(0, 1 << 50, 2, 4), &["memory"]);
}

#[test]
fn routes_that_cannot_be_used() {
    let folder = Folder::new();
    folder
        .run(&format!("{SMALL} --ranks 2 --net tcp"))
        .fails(&["tcp would not be used", "--hosts"]);
    for (net, hosts) in [("verbs", 1), ("verbs", 2), ("gdaki", 1), ("gdaki", 2)] {
        let mut command = folder.command(&format!("{SMALL} --ranks 2 --hosts {hosts} --net {net}"));
        let refused = format!("the {net} route does not work");
        // Whatever this machine has, it has no NIC of that name.
        crate::process::run(command.env("WARPWIRE_NICS", "absent0")).fails(&[&refused]);
        let outcome = crate::process::run(command.env("WARPWIRE_VERBS_LIBRARY", "libabsent.so"));
        outcome.fails(&[&refused, "cannot load libabsent.so"]);
    }
}

#[test]
fn cuda_without_a_gpu() {
    let folder = Folder::new();
    for command in [&format!("{SMALL} --output out"), "bench"] {
        let mut command = folder.command(&format!("{command} --device cuda"));
        run(command.env("CUDA_VISIBLE_DEVICES", "")).fails(&["no usable CUDA GPU"]);
    }
    assert_eq!(folder.names(), ["sample"]);

    let mut auto = folder.command(&format!("{SMALL} --json"));
    let report = run(auto.env("CUDA_VISIBLE_DEVICES", "").env_remove("WARPWIRE_DEVICE")).json();
    assert_eq!(report["device"], "cpu");
}

#[test]
fn an_output_that_cannot_be_written_is_found_first() {
    let folder = Folder::new();
    fs::create_dir(folder.path("folder")).unwrap();
    // The job itself would be refused for its size.
    let job = "moe --experts 4 --tokens 1000000000000 --output";
    for (output, cause) in [
        ("absent/y", "No such file"),
        ("sample/y", "Not a directory"),
        ("folder", "is a directory"),
        ("absent/", "is a directory"),
    ] {
        folder.run(&format!("{job} {output}")).fails(&["cannot write", cause]);
    }
    assert_eq!(folder.names(), ["folder", "sample"]);

    // Rank 1 has no output to try, and learns of it from rank 0.
    let launched = folder.run(&format!("run -n 2 -- $BIN {job} absent/y"));
    assert_eq!(launched.fails(&[]).stderr.matches("cannot write").count(), 2, "{launched}");
}

#[test]
fn processes_that_disagree_all_say_on_what() {
    let folder = Folder::new();
    let mut layer = Layer::random(6, 8, 2, 4);
    folder.write("in0", &layer.bytes());
    layer.tensor("x").values[47] += 1.0;
    folder.write("in1", &layer.bytes());
    for (words, field) in [
        ("moe --experts 4 --input in$WARPWIRE_RANK", "--input"),
        ("moe --experts $((4 + WARPWIRE_RANK))", "--experts"),
        ("moe --experts 4 --tokens $WARPWIRE_RANK", "--tokens"),
        ("moe --experts 4 --iters $((1 + WARPWIRE_RANK))", "--iters"),
    ] {
        let outcome = run(&mut folder.script(2, &format!("exec \"$BIN\" {words}")));
        let complaint = format!("ranks disagree on {field}");
        assert_eq!(outcome.fails(&[]).stderr.matches(&complaint).count(), 2, "{outcome}");
    }
    folder.run(&format!("run -n 2 -- $BIN {SMALL} --ranks 3")).fails(&["--ranks is 3", "2 ranks"]);
}

#[test]
fn a_closed_stdout() {
    let folder = Folder::new();
    for words in [SMALL, "--help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        Running::start_with(&mut folder.command(words), |_| writer.into())
            .finish()
            .fails(&["stdout"]);
    }
}

#[test]
fn the_output_never_replaces_the_input() {
    let folder = Folder::without_device();
    let sample = folder.read("sample");
    std::os::unix::fs::symlink("sample", folder.path("soft")).unwrap();
    std::os::unix::fs::symlink(".", folder.path("here")).unwrap();
    std::fs::hard_link(folder.path("sample"), folder.path("hard")).unwrap();
    for input in ["sample", "soft"] {
        for output in ["sample", "./sample", "here/sample", "soft", "hard"] {
            let words = format!("moe --experts 32 --input {input} --output {output}");
            folder.run(&words).fails(&["it is the --input file"]);
        }
    }
    assert!(folder.read("sample") == sample);
}
