import pytest

from headrace.config.documents import Section, parse_document, read_document
from headrace.core.errors import ConfigError, InvalidFiles

LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


class Sample(Section):
    event_time: str


def test_words_and_dates_stay_text():
    assert parse_document("[NO, on, 2024-01-31, 17:00:00, =]", "f").data == [
        "NO",
        "on",
        "2024-01-31",
        "17:00:00",
        "=",
    ]


def test_a_number_can_be_had_as_it_was_typed():
    document = parse_document("a: [1.10, 007]", "f")
    assert [document.written(["a", index]) for index in range(3)] == ["1.10", "007", None]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_the_same_as_windows_saves_it(encoding):
    document = parse_document("a: 1\r\nb: é\r\n".encode(encoding), "f")
    assert (document.data, document.finding(["b"], "").line) == ({"a": 1, "b": "é"}, 2)


def test_json_escapes_give_whole_characters():
    assert parse_document(r'{"a": "\ud83d\ude00"}', "f").data == {"a": "\U0001f600"}


def test_a_merged_key_is_found_where_it_was_written():
    document = parse_document("base: &base\n  a: 1\n  b: 1\nuse:\n  <<: *base\n  b: 2\n", "f")
    assert [document.finding(["use", key], "").line for key in "abc"] == [2, 6, 4]


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("a: 1\na: 2", 2, 'duplicate key "a"; keep one'),
        ("a:\n\tb: 1", 2, "use spaces"),
        ('a: 1\nb: "\\d"', 2, "single quotes"),
        ("a: 1\n---\nb: 1", 2, "second document"),
        ("a:\xa01\nb: 1".encode(), 2, "no-break space"),
        ("```yaml\na: 1", 1, "Markdown fence"),
        (b"a: \xe9t\xe9", 1, "save it as UTF-8"),
        ("a: !!python/name:os.getcwd", 1, "not valid YAML"),
        ("a: !!int x", 1, "cannot be read"),
        ("&a [*a]", 1, "refers to itself"),
        ("- " * 2000, 1, "levels deep"),
        (LAUGHS, 1, "aliases are written out"),
        ("#" * 2**23, 1, "larger than 4 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_file_that_cannot_be_read_gets_its_cause_and_line(source, line, words):
    with pytest.raises(InvalidFiles) as caught:
        parse_document(source, "f")
    [finding] = caught.value.findings
    assert finding.line == line
    assert words in finding.message


def test_a_misspelt_key_gets_a_suggestion():
    with pytest.raises(InvalidFiles, match=r"f:2: unknown key eventime; did you mean eventTime\?"):
        parse_document("# A pipeline\neventime: at", "f").parse(Sample)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"nothing\.yaml: No such file"):
        read_document(tmp_path, "nothing.yaml")
