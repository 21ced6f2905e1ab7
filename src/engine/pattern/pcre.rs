//! Rewrites PCRE's syntax in that of `fancy_regex`, where the two differ.
//!
//! They agree on groups, look-around, quantifiers and anchors. They differ in escapes and inside
//! brackets, where Rust has nested classes and set operators. So every literal that could be misread is
//! written as `\xHH`. What is malformed is copied, for `fancy_regex` to refuse.

use std::fmt::Write;

/// One piece of a pattern.
enum Atom {
    Byte(u8),
    /// A set of bytes such as `\w`, in a form that is valid inside brackets and outside.
    Set(String),
    /// Syntax that both dialects share.
    Verbatim(String),
}

struct Translator<'a> {
    rest: &'a [u8],
    /// Between `\Q` and `\E`.
    is_quoted: bool,
    out: String,
}

pub(super) fn translate(pattern: &str) -> String {
    let mut translator = Translator { rest: pattern.as_bytes(), is_quoted: false, out: String::new() };
    while !translator.at_end() {
        if translator.take_syntax(b"(?#") {
            translator.take_through(b")");
        } else if translator.take_syntax(b"[") {
            translator.class();
        } else {
            let atom = translator.atom(false);
            translator.write(&atom);
        }
    }
    translator.out
}

impl Translator<'_> {
    /// Passes over any `\Q` and `\E`, and says whether the pattern ends there.
    fn at_end(&mut self) -> bool {
        loop {
            if self.take(b"\\E") {
                self.is_quoted = false;
            } else if self.take_syntax(b"\\Q") {
                self.is_quoted = true;
            } else {
                return self.rest.is_empty();
            }
        }
    }

    fn take(&mut self, prefix: &[u8]) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn take_syntax(&mut self, prefix: &[u8]) -> bool {
        !self.is_quoted && self.take(prefix)
    }

    /// Takes all up to and including `end`, or else all that is left.
    fn take_through(&mut self, end: &[u8]) -> String {
        let found = self.rest.windows(end.len()).position(|window| window == end);
        let (taken, rest) = self.rest.split_at(found.map_or(self.rest.len(), |at| at + end.len()));
        self.rest = rest;
        String::from_utf8_lossy(taken).into()
    }

    fn take_digits(&mut self, radix: u32, most: usize) -> u8 {
        let digit = |byte: &u8| char::from(*byte).to_digit(radix);
        let digits: Vec<u32> = self.rest.iter().take(most).map_while(digit).collect();
        self.rest = &self.rest[digits.len()..];
        digits.into_iter().fold(0, |number, digit| number * radix + digit) as u8
    }

    /// Translates a class whose `[` has been taken.
    fn class(&mut self) {
        let opening = if self.take(b"^") { "[^" } else { "[" };
        self.out.push_str(opening);
        let mut is_first = true;
        while !self.at_end() {
            if !std::mem::take(&mut is_first) && self.take_syntax(b"]") {
                return self.out.push(']');
            }
            let first = self.atom(true);
            self.write(&first);
            // A hyphen makes a range only between two bytes. Anywhere else it stands for itself.
            let is_range = matches!((&first, self.rest), (Atom::Byte(_), [b'-', next, ..]) if *next != b']');
            if is_range && self.take_syntax(b"-") && !self.at_end() {
                let last = self.atom(true);
                self.out.push_str(if matches!(last, Atom::Byte(_)) { "-" } else { "\\x2D" });
                self.write(&last);
            }
        }
    }

    fn atom(&mut self, in_class: bool) -> Atom {
        let Some((&byte, rest)) = self.rest.split_first() else { return Atom::Verbatim(String::new()) };
        self.rest = rest;
        match byte {
            _ if self.is_quoted || !byte.is_ascii() => Atom::Byte(byte),
            b'\\' => self.escape(in_class),
            b'[' if in_class && is_posix_class(rest) => Atom::Set(format!("[{}", self.take_through(b":]"))),
            _ if in_class => Atom::Byte(byte),
            _ => Atom::Verbatim(char::from(byte).into()),
        }
    }

    /// Translates an escape whose backslash has been taken.
    fn escape(&mut self, in_class: bool) -> Atom {
        let is_octal = match self.rest {
            [b'0', ..] | [b'1'..=b'3', b'0'..=b'7', b'0'..=b'7', ..] => true,
            [b'1'..=b'7', ..] => in_class,
            _ => false,
        };
        if is_octal {
            return Atom::Byte(self.take_digits(8, 3));
        }
        let Some((&letter, rest)) = self.rest.split_first() else { return Atom::Verbatim("\\".into()) };
        self.rest = rest;
        let verbatim = format!("\\{}", char::from(letter));
        match (letter, rest) {
            (b'x', [b'{', _, b'}', ..] | [b'{', _, _, b'}', ..]) => {
                self.take(b"{");
                let byte = self.take_digits(16, 2);
                self.take(b"}");
                Atom::Byte(byte)
            }
            (b'x' | b'p' | b'P' | b'u', [b'{', ..]) => Atom::Verbatim(verbatim + &self.take_through(b"}")),
            (b'x', _) => Atom::Byte(self.take_digits(16, 2)),
            (b'c', [control, rest @ ..]) => {
                self.rest = rest;
                Atom::Byte(control.to_ascii_uppercase() ^ 0x40)
            }
            (b'b', _) if in_class => Atom::Byte(8),
            (b'a', _) => Atom::Byte(7),
            (b'e', _) => Atom::Byte(27),
            (b'f', _) => Atom::Byte(12),
            (b'n', _) => Atom::Byte(b'\n'),
            (b'r', _) => Atom::Byte(b'\r'),
            (b't', _) => Atom::Byte(b'\t'),
            (b'h', _) => Atom::Set(r"[\t\x20\xA0]".into()),
            (b'H', _) => Atom::Set(r"[^\t\x20\xA0]".into()),
            (b'v', _) => Atom::Set(r"[\x0A-\x0D\x85]".into()),
            (b'V', _) => Atom::Set(r"[^\x0A-\x0D\x85]".into()),
            (b'd' | b'D' | b's' | b'S' | b'w' | b'W', _) => Atom::Set(verbatim),
            _ if letter.is_ascii_alphanumeric() => Atom::Verbatim(verbatim),
            _ => Atom::Byte(letter),
        }
    }

    fn write(&mut self, atom: &Atom) {
        match atom {
            Atom::Byte(byte) => write!(self.out, "\\x{byte:02X}").expect("a string takes any text"),
            Atom::Set(text) | Atom::Verbatim(text) => self.out.push_str(text),
        }
    }
}

/// Whether `rest`, which follows a `[` inside a class, goes on as `:alpha:]` or `:^alpha:]` do.
fn is_posix_class(rest: &[u8]) -> bool {
    let Some(rest) = rest.strip_prefix(b":") else { return false };
    let name_bytes = rest.iter().take_while(|byte| byte.is_ascii_lowercase() || **byte == b'^').count();
    name_bytes > 0 && rest[name_bytes..].starts_with(b":]")
}
