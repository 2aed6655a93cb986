"""A report for CI systems. Users' text stays text in each."""

import posixpath
from collections.abc import Iterator
from xml.etree import ElementTree

from headrace.ops.check.report import Remark, Report

_DATA = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY = _DATA | str.maketrans({":": "%3A", ",": "%2C"})
_COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}


def junit(report: Report) -> str:
    """One test case for each error, and one that passes for each file that has none."""
    suite = ElementTree.Element("testsuite", name="headrace check", errors="0")
    for file in sorted({*report.files, *(one.file for one in report.findings)}):
        remarks, name = [one for one in report.findings if one.file == file], _shown(file)
        errors = [one for one in remarks if one.severity == "error"]
        for one in errors:
            title = _shown(f"line {one.line}: {one.message}")
            case = ElementTree.SubElement(
                suite, "testcase", classname=name, name=title, file=name, line=str(one.line)
            )
            ElementTree.SubElement(case, "failure", type=one.kind, message=_shown(str(one))).text = _line(one)
        if not errors:
            case = ElementTree.SubElement(suite, "testcase", classname=name, name="check", file=name)
        if others := [_line(one) for one in remarks if one.severity != "error"]:
            ElementTree.SubElement(case, "system-out").text = "\n".join(others)
    suite.attrib |= {"tests": str(len(suite)), "failures": str(report.count("error"))}
    suites = ElementTree.Element("testsuites")
    suites.append(suite)
    ElementTree.indent(suites)
    return str(ElementTree.tostring(suites, "us-ascii", xml_declaration=True), "ascii")


def annotations(report: Report, folder: str) -> Iterator[str]:
    """GitHub's workflow commands. `folder` is the workspace's place in the repository."""
    for one in report.findings:
        file = _shown(posixpath.normpath(posixpath.join(folder, one.file))).translate(_PROPERTY)
        text = "\n".join(map(_shown, [str(one), f"Fix: {one.fix}"] if one.fix else [str(one)]))
        properties = f"file={file},line={one.line},title=headrace {one.kind}"
        yield f"::{_COMMANDS[one.severity]} {properties}::{text.translate(_DATA)}"


def _line(remark: Remark) -> str:
    fix = f". Fix: {remark.fix}" if remark.fix else ""
    return _shown(f"{remark.file}:{remark.line}: {remark.severity}: {remark}{fix}")


def _shown(text: str) -> str:
    """XML has no way to write most control characters, and a log would act on them."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
