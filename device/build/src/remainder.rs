//! Makes `%` on floats exact.
//!
//! LLVM writes `x % y` as `x - trunc(x / y) * y`, which is wrong once the quotient is inexact: `1e10 % 3` comes out as
//! hundreds. No option changes that, so its last instruction is replaced here with a call of `warpwire_simt`'s function.
//! LLVM's choice of `x` for an infinite `y` goes too: it is wrong if `x` is infinite. With a constant operand, the division can be a multiplication, an addition or a reciprocal, or be missing.

use std::collections::HashMap;

const DIVISIONS: [&str; 4] = ["div.rn.", "mul.rn.", "add.rn.", "rcp.rn."];

/// Stands for the opcode of an instruction that was replaced.
const REMAINDER: &str = "remainder";

/// For each register, the last instruction that wrote it, with its other operands.
#[derive(Default)]
struct Definitions<'a>(HashMap<&'a str, (&'a str, Vec<&'a str>)>);

impl<'a> Definitions<'a> {
    fn operands(&self, register: &str, opcode: &str) -> Option<&[&'a str]> {
        self.0
            .get(register)
            .filter(|(found, _)| found.starts_with(opcode))
            .map(|(_, operands)| &operands[..])
    }

    fn without_sign(&self, operand: &'a str) -> &'a str {
        self.operands(operand, "neg.").map_or(operand, |operands| operands[0])
    }

    /// Whether `operand` is `x`, divided by something and truncated, with either sign.
    fn is_quotient(&self, operand: &'a str, x: &'a str) -> bool {
        let Some(&[quotient]) = self.operands(self.without_sign(operand), "cvt.rzi.") else {
            return false;
        };
        let is_x = |operand: &&'a str| {
            self.without_sign(operand) == self.without_sign(x)
                || !(operand.starts_with('%') || x.starts_with('%'))
        };
        let divides = |opcode| {
            let operands = self.operands(self.without_sign(quotient), opcode);
            operands
                .is_some_and(|all| all.iter().any(is_x) || (all.len() == 1 && !x.starts_with('%')))
        };
        is_x(&quotient) || DIVISIONS.into_iter().any(divides)
    }

    /// Whether a `selp` with these operands passes over a remainder if its divisor is infinite.
    fn is_guard(&self, operands: &[&'a str]) -> bool {
        matches!(operands, [_, rest, test]
            if self.operands(rest, REMAINDER).and(self.operands(test, "testp.infinite.")).is_some())
    }

    /// If this instruction ends a remainder: the dividend, and the divisor unless that is 1.
    fn remainder(&self, opcode: &str, operands: &[&'a str]) -> Option<(&'a str, Option<&'a str>)> {
        let orders = match (&opcode[..opcode.len() - 3], operands) {
            ("fma.rn.", &[a, b, x]) => vec![(a, x, Some(b)), (b, x, Some(a))],
            ("add.rn.", &[a, b]) => vec![(a, b, None), (b, a, None)],
            ("sub.rn.", &[x, b]) => vec![(b, x, None)],
            _ => return None,
        };
        orders
            .into_iter()
            .find(|&(quotient, x, _)| self.is_quotient(quotient, x))
            .map(|(_, x, y)| (x, y))
    }
}

fn call(bits: &str, to: &str, x: &str, y: Option<&str>) -> String {
    let y = y.unwrap_or(if bits == "32" { "0f3F800000" } else { "0d3FF0000000000000" });
    format!(
        "\t{{\n\t.param .b{bits} x;\n\t.param .b{bits} y;\n\t.param .b{bits} rest;\n\
         \tst.param.b{bits} [x], {x};\n\tst.param.b{bits} [y], {y};\n\
         \tcall (rest), warpwire_remainder_f{bits}, (x, y);\n\tld.param.b{bits} {to}, [rest];\n\t}}\n"
    )
}

pub(crate) fn exact(module: &str) -> String {
    let (mut out, mut known, mut inline) =
        (String::with_capacity(module.len()), Definitions::default(), false);
    for line in module.split_inclusive('\n') {
        match line.trim() {
            "// begin inline asm" => inline = true,
            "// end inline asm" => inline = false,
            _ if line == "}\n" => known.0.clear(),
            _ => {}
        }
        let (opcode, rest) = line.trim().split_once(' ').unwrap_or_default();
        let bits = ["32", "64"]
            .into_iter()
            .find(|bits| opcode.strip_suffix(bits).is_some_and(|rest| rest.ends_with(".f")));
        let mut operands = rest.trim_end_matches(';').split(',').map(str::trim);
        if let (false, Some(bits), Some(to)) = (inline, bits, operands.next()) {
            let operands = Vec::from_iter(operands);
            if opcode.starts_with("selp.") && known.is_guard(&operands) {
                out += &format!("\tmov.f{bits} \t{to}, {};\n", operands[1]);
                known.0.insert(to, (opcode, operands));
                continue;
            }
            let found = known.remainder(opcode, &operands);
            known.0.insert(to, (if found.is_some() { REMAINDER } else { opcode }, operands));
            if let Some((x, y)) = found {
                out += &call(bits, to, x, y);
                continue;
            }
        }
        out += line;
        if line.starts_with(".address_size") {
            out.extend(["32", "64"].map(|bits| {
                format!(".visible .func (.param .b{bits} rest) warpwire_remainder_f{bits}(.param .b{bits} x, .param .b{bits} y);\n")
            }));
        }
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(instructions: &[&str]) -> String {
        instructions.iter().map(|one| format!("\t{one};\n")).collect()
    }

    #[test]
    fn every_form_of_a_remainder_becomes_a_call() {
        let truncate = "cvt.rzi.f32.f32 \t%r4, %r3";
        for (divide, last, x, y) in [
            ("div.rn.f32 \t%r3, %r1, %r2", "fma.rn.f32 \t%r6, %r5, %r2, %r1", "%r1", Some("%r2")),
            (
                "mul.rn.f32 \t%r3, %r1, 0f40800000",
                "fma.rn.f32 \t%r6, %r4, 0fBE800000, %r1",
                "%r1",
                Some("0fBE800000"),
            ),
            (
                "add.rn.f32 \t%r3, %r1, %r1",
                "fma.rn.f32 \t%r6, %r4, 0fBF000000, %r1",
                "%r1",
                Some("0fBF000000"),
            ),
            (
                "rcp.rn.f32 \t%r3, %r2",
                "fma.rn.f32 \t%r6, %r5, %r2, 0f3F800000",
                "0f3F800000",
                Some("%r2"),
            ),
            ("neg.f32 \t%r3, %r1", "add.rn.f32 \t%r6, %r1, %r4", "%r1", None),
            ("abs.f32 \t%r3, %r1", "sub.rn.f32 \t%r6, %r3, %r4", "%r3", None),
        ] {
            let before = lines(&[divide, truncate, "neg.f32 \t%r5, %r4"]);
            assert_eq!(
                exact(&(before.clone() + &lines(&[last]))),
                before + &call("32", "%r6", x, y)
            );
        }
    }

    #[test]
    fn an_infinite_divisor_is_left_to_the_call() {
        let module = exact(&lines(&[
            "div.rn.f32 \t%r3, %r1, %r2",
            "cvt.rzi.f32.f32 \t%r4, %r3",
            "fma.rn.f32 \t%r6, %r4, %r2, %r1",
            "testp.infinite.f32 \t%p1, %r2",
            "selp.f32 \t%r7, %r1, %r6, %p1",
            "selp.f32 \t%r8, %r1, %r7, %p1",
        ]));
        assert!(module.ends_with(&lines(&["mov.f32 \t%r7, %r6", "selp.f32 \t%r8, %r1, %r7, %p1"])));
    }

    #[test]
    fn other_uses_of_a_truncated_quotient_stay() {
        let [divide, truncate] = ["div.rn.f32 \t%r3, %r1, %r2", "cvt.rzi.f32.f32 \t%r4, %r3"];
        let unrelated = lines(&[divide, truncate, "fma.rn.f32 \t%r6, %r4, %r2, %r9"]);
        let by_hand = format!(
            "\t// begin inline asm\n{}\t// end inline asm\n",
            lines(&[divide, truncate, "fma.rn.f32 \t%r6, %r4, %r2, %r1"])
        );
        assert_eq!([exact(&unrelated), exact(&by_hand)], [unrelated, by_hand]);
    }
}
