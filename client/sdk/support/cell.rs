//! Text in a cell. [`read`] gives back exactly what [`write`] was given.

use super::text::is_dangerous;

/// A cell that starts with one of these is a formula to a spreadsheet, unless an apostrophe comes first.
const FORMULA_STARTS: [char; 4] = ['=', '+', '-', '@'];
const ESCAPE: &str = "\\u{";
/// An empty cell is no value at all, so the empty value needs a spelling.
const EMPTY: &str = "\\u{}";

/// Escapes what would drive a terminal or be trimmed, and guards what would be a formula.
pub fn write(value: &str) -> String {
    if value.is_empty() {
        return EMPTY.into();
    }
    let mut text = String::with_capacity(value.len());
    for (at, c) in value.char_indices() {
        let is_at_edge = at == 0 || at + c.len_utf8() == value.len();
        if (c != '\n' && is_dangerous(c)) || (is_at_edge && c.is_whitespace()) || value[at..].starts_with(ESCAPE) {
            text.extend(c.escape_unicode());
        } else {
            text.push(c);
        }
    }
    if needs_guard(&text) { format!("'{text}") } else { text }
}

/// `None` if the cell is blank.
pub fn read(text: &str) -> Option<String> {
    let text = text.trim();
    if text.is_empty() || text == EMPTY {
        return (text == EMPTY).then(String::new);
    }
    let mut rest = text.strip_prefix('\'').filter(|rest| needs_guard(rest)).unwrap_or(text);
    let mut value = String::with_capacity(rest.len());
    while let Some(c) = rest.chars().next() {
        let (c, after) = match c {
            '\\' => unescape(rest),
            '\r' => rest.strip_prefix("\r\n").map(|after| ('\n', after)),
            _ => None,
        }
        .unwrap_or((c, &rest[c.len_utf8()..]));
        value.push(c);
        rest = after;
    }
    Some(value)
}

/// Only what [`write`] escapes, so that other text with backslashes stays as it was typed.
fn unescape(text: &str) -> Option<(char, &str)> {
    let rest = text.strip_prefix(ESCAPE)?;
    let end = rest.bytes().take(5).position(|byte| byte == b'}')?;
    let c = char::from_u32(u32::from_str_radix(&rest[..end], 16).ok()?)?;
    (is_dangerous(c) || c.is_whitespace() || c == '\\').then_some((c, &rest[end + 1..]))
}

fn needs_guard(text: &str) -> bool {
    text.trim_start_matches('\'').trim_start().starts_with(FORMULA_STARTS)
}

#[test]
fn any_text_comes_back_and_is_never_a_formula_or_a_command() {
    let parts =
        ["\\", "u{", "\\u{", "}", "9", "5c", "'", "=", "-", " ", "\u{a0}", "\t", "\r", "\n", "\0", "\u{202e}", "ß"];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let value = String::from_iter((0..random.usize(..7)).map(|_| parts[random.usize(..parts.len())]));
        let cell = write(&value);
        assert_eq!(read(&cell).as_ref(), Some(&value), "{cell:?}");
        assert!(
            !cell.trim().starts_with(FORMULA_STARTS) && !cell.contains(|c| c != '\n' && is_dangerous(c)),
            "{cell:?}"
        );
    }
    for typed in ["C:\\temp\\new", "\\u{41}", "'quoted'"] {
        assert_eq!(read(typed).as_deref(), Some(typed));
    }
}
