//! SQL text in the form in which it is matched, and in the form in which it is shown.

use std::borrow::Cow;
use std::cell::OnceCell;

/// Only the start of a longer statement is matched.
pub const MAX_SQL: usize = 64 << 10;
const MAX_SHOWN: usize = 200;

pub struct Sql<'a> {
    text: Cow<'a, [u8]>,
    is_mysql: bool,
    normal: OnceCell<Normal>,
}

#[derive(Default)]
struct Normal {
    text: Vec<u8>,
    /// Where a `;` stands between two statements.
    breaks: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    /// White space or a comment.
    Gap,
    Literal,
    Other,
}

impl<'a> Sql<'a> {
    pub fn new(text: &'a [u8], is_mysql: bool) -> Sql<'a> {
        Sql { text: text[..text.len().min(MAX_SQL)].into(), is_mysql, normal: OnceCell::new() }
    }

    pub fn into_owned(self) -> Sql<'static> {
        Sql { text: self.text.into_owned().into(), is_mysql: self.is_mysql, normal: self.normal }
    }

    pub fn size(&self) -> usize {
        self.text.len()
    }

    /// In lower case, without comments or a last `;`, and with one space for each run of white space.
    pub fn normal(&self) -> &[u8] {
        &self.normalised().text
    }

    /// The whole in its normal form and, if it has several statements, each of those.
    pub fn forms(&self) -> impl Iterator<Item = &[u8]> {
        let Normal { text, breaks } = self.normalised();
        let starts = [0].into_iter().chain(breaks.iter().map(|at| at + 1));
        let ends = breaks.iter().copied().chain((!breaks.is_empty()).then_some(text.len()));
        [&text[..]].into_iter().chain(starts.zip(ends).map(|(start, end)| text[start..end].trim_ascii()))
    }

    /// Whether it begins with a statement that ends its transaction by committing it.
    pub fn commits(&self) -> bool {
        let first = self.normal().split(|byte| !byte.is_ascii_alphabetic()).next();
        matches!(first, Some(b"commit" | b"end")) || self.normal().starts_with(b"prepare transaction ")
    }

    /// Its start, with `?` for each string and number.
    pub fn masked(&self) -> String {
        let mut shown = Vec::new();
        for (token, text) in self.tokens() {
            match token {
                _ if shown.len() > MAX_SHOWN => break,
                Token::Gap => shown.extend(shown.last().is_some_and(|last| *last != b' ').then_some(b' ')),
                Token::Literal => shown.push(b'?'),
                Token::Other => shown.extend(text.iter().take(MAX_SHOWN)),
            }
        }
        String::from_utf8_lossy(shown.trim_ascii()).into_owned()
    }

    fn normalised(&self) -> &Normal {
        self.normal.get_or_init(|| {
            let mut normal = Normal { text: Vec::with_capacity(self.text.len()), breaks: Vec::new() };
            for (token, text) in self.tokens() {
                if text == b";" {
                    normal.breaks.push(normal.text.len());
                }
                for byte in if token == Token::Gap { b" " } else { text } {
                    match byte.is_ascii_whitespace() {
                        true if normal.text.last().is_none_or(|last| *last == b' ') => {}
                        true => normal.text.push(b' '),
                        false => normal.text.push(byte.to_ascii_lowercase()),
                    }
                }
            }
            while normal.text.pop_if(|last| b"; ".contains(last)).is_some() {}
            normal.breaks.retain(|at| *at < normal.text.len());
            if !normal.text.is_ascii() {
                let lower = |text| String::from_utf8_lossy(text).to_lowercase().into_bytes();
                // The few letters whose lower case has another length would move the breaks.
                normal.text = Some(lower(&normal.text))
                    .filter(|lower| lower.len() == normal.text.len())
                    .unwrap_or(normal.text.clone());
            }
            normal
        })
    }

    fn tokens(&self) -> impl Iterator<Item = (Token, &[u8])> {
        let mut rest = &self.text[..];
        std::iter::from_fn(move || {
            let (token, length) = first_token(rest, self.is_mysql)?;
            rest.split_off(..length.clamp(1, rest.len())).map(|text| (token, text))
        })
    }
}

fn first_token(text: &[u8], is_mysql: bool) -> Option<(Token, usize)> {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_$".contains(byte) || !byte.is_ascii();
    let run = |from: usize, belongs: &dyn Fn(&u8) -> bool| {
        from + text[from..].iter().take_while(|byte| belongs(byte)).count()
    };
    let line = || run(0, &|byte| *byte != b'\n');
    Some(match text {
        [] => return None,
        [byte, ..] if byte.is_ascii_whitespace() => (Token::Gap, 1),
        [b'-', b'-', rest @ ..] if !is_mysql || rest.first().is_none_or(u8::is_ascii_whitespace) => {
            (Token::Gap, line())
        }
        [b'#', ..] if is_mysql => (Token::Gap, line()),
        [b'/', b'*', ..] => (Token::Gap, comment_length(text, !is_mysql)),
        [b'\'', ..] => (Token::Literal, quoted_length(text, is_mysql)),
        [b'"', ..] if is_mysql => (Token::Literal, quoted_length(text, true)),
        [b'"' | b'`', ..] => (Token::Other, quoted_length(text, false)),
        [b'e' | b'E', b'\'', ..] if !is_mysql => (Token::Literal, 1 + quoted_length(&text[1..], true)),
        [b'0'..=b'9', ..] => (Token::Literal, run(0, &|byte| byte.is_ascii_alphanumeric() || *byte == b'.')),
        [b'$', next, ..] if !is_mysql && !next.is_ascii_digit() => {
            let tag = run(1, &|byte| *byte != b'$' && is_in_word(byte)) + 1;
            match text.split_at_checked(tag).filter(|(tag, _)| tag.ends_with(b"$")) {
                Some((tag, rest)) => {
                    (Token::Literal, memchr::memmem::find(rest, tag).map_or(text.len(), |at| at + 2 * tag.len()))
                }
                None => (Token::Other, tag - 1),
            }
        }
        _ => (Token::Other, text.iter().take_while(|byte| is_in_word(byte)).count()),
    })
}

fn quoted_length(text: &[u8], has_escapes: bool) -> usize {
    let mut at = 1;
    while let Some(&byte) = text.get(at) {
        let is_doubled = byte == text[0] && text.get(at + 1) == Some(&byte);
        match is_doubled || (has_escapes && byte == b'\\') {
            true => at += 2,
            false if byte == text[0] => return at + 1,
            false => at += 1,
        }
    }
    text.len()
}

fn comment_length(text: &[u8], nests: bool) -> usize {
    let (mut at, mut depth) = (2, 1);
    while depth > 0 && at < text.len() {
        (at, depth) = match &text[at..] {
            [b'*', b'/', ..] => (at + 2, depth - 1),
            [b'/', b'*', ..] if nests => (at + 2, depth + 1),
            _ => (at + 1, depth),
        };
    }
    at
}

#[cfg(test)]
mod tests {
    use super::*;

    fn forms(text: &str, is_mysql: bool) -> Vec<String> {
        Sql::new(text.as_bytes(), is_mysql).forms().map(|form| String::from_utf8_lossy(form).into()).collect()
    }

    #[test]
    fn case_space_comments_and_a_last_semicolon_make_no_difference() {
        assert_eq!(forms("/* a /* b */ */ SELECT\t*\r\n FROM Ö -- c\n ; ", false), ["select * from ö"]);
        assert_eq!(forms("# a\nselect 1--1 /* /* */ ;", true), ["select 1--1"]);
        assert_eq!(
            forms("select '--;', $a$;$a$; COMMIT;", false),
            ["select '--;', $a$;$a$; commit", "select '--;', $a$;$a$", "commit"]
        );
    }

    #[test]
    fn no_literal_is_shown() {
        let masked = |text: &str, is_mysql| Sql::new(text.as_bytes(), is_mysql).masked();
        assert_eq!(
            masked(r#"update t1 set "a" = 'it''s', b = E'\'x', c = $$y$$, d = 4.5 where e = $1 -- z"#, false),
            r#"update t1 set "a" = ?, b = ?, c = ?, d = ? where e = $1"#
        );
        assert_eq!(masked(r#"insert `t` values ("a\"b", 'c\'d', 0xff, 'cut"#, true), "insert `t` values (?, ?, ?, ?");
    }
}
