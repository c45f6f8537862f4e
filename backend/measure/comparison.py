"""What `verify` returns: plain data, which prints as a table in a terminal and in a notebook."""

import html
from dataclasses import dataclass

from fixed_inductor.passes.review import Finding, Gap
from fixed_inductor.report import format_report, format_table, printable

_HEADINGS = ["", "output error", "gradient error", "non-finite", "time", "peak memory"]


@dataclass(frozen=True)
class Measurement:
    """One way of running the model. A figure is None if it could not be taken."""

    name: str
    #: The relative L2 error of the worst output.
    output_error: float | None = None
    #: The relative L2 error of all gradients together.
    gradient_error: float | None = None
    #: The NaNs in outputs and gradients, and the infinities that the reference does not have.
    non_finite: int | None = None
    #: The median time of a forward and backward pass, after compilation.
    seconds: float | None = None
    #: The most tensor memory that such a pass adds.
    peak_bytes: int | None = None
    raised: str | None = None
    #: The output behind `output_error`, and the tensor whose gradient adds most to `gradient_error`.
    worst_output: str | None = None
    worst_gradient: str | None = None


@dataclass(frozen=True, repr=False)
class Verification:
    """`rows` are eager mode, stock Inductor and this backend, in that order."""

    rows: list[Measurement]
    findings: list[Finding]
    not_analysed: list[Gap]
    #: The ops that have no float64 form, and ran in the program's own dtypes in the reference too.
    not_promoted: list[str]
    reference_raised: str | None = None

    def report(self, diff: bool = False) -> str:
        """The table, the findings and the gaps. With `diff`, each finding is followed by its graph diff."""
        table = format_table([_HEADINGS, *map(_cells, self.rows)])
        return "\n\n".join([table, *self._notes(diff)])

    def __repr__(self) -> str:
        return self.report()

    def _repr_html_(self) -> str:
        rows = [_html_row("th", _HEADINGS), *(_html_row("td", _cells(row)) for row in self.rows)]
        notes = "".join(f"<pre>{html.escape(note)}</pre>" for note in self._notes(diff=False))
        diffs = "".join(
            f"<details><summary>{html.escape(f'Graph diff: {finding.rule}, line {finding.lineno}')}</summary>"
            f"<pre>{html.escape(finding.diff)}</pre></details>"
            for finding in self.findings
            if finding.diff
        )
        return f"<table>{''.join(rows)}</table>{notes}{diffs}"

    def _notes(self, diff: bool) -> list[str]:
        if self.reference_raised:
            reference = f"No error was measured: the float64 reference raised {self.reference_raised}"
        else:
            reference = "Errors are relative, against the repaired program in float64."
            if self.not_promoted:
                reference += f" These ops kept their own precision there: {', '.join(self.not_promoted)}."
        return [printable(reference), *self._worst(), *format_report(self.findings, self.not_analysed, diff)]

    def _worst(self) -> list[str]:
        outputs = [(row.output_error or 0.0, row.name, row.worst_output) for row in self.rows if row.worst_output]
        gradients = [
            (row.gradient_error or 0.0, row.name, row.worst_gradient) for row in self.rows if row.worst_gradient
        ]
        sentences = []
        for template, figures in ("output error is in", outputs), ("gradient error comes mainly from", gradients):
            if figures:
                _, variant, tensor = max(figures, key=lambda figure: figure[0])
                sentences.append(f"The worst {template} {tensor} ({variant}).")
        return [printable(" ".join(sentences))] if sentences else []


def _cells(row: Measurement) -> list[str]:
    if row.raised:
        return [row.name, f"raised {printable(row.raised)}"]
    errors = ["-" if error is None else f"{error:.2e}" for error in (row.output_error, row.gradient_error)]
    time = "-" if row.seconds is None else f"{row.seconds * 1e3:.2f} ms"
    return [row.name, *errors, str(row.non_finite), time, "-" if row.peak_bytes is None else _size(row.peak_bytes)]


def _size(count: int) -> str:
    units = ((f"{count / 1024**power:.1f} {unit}", power) for power, unit in ((3, "GiB"), (2, "MiB"), (1, "KiB")))
    return next((text for text, power in units if count >= 1024**power), f"{count} B")


def _html_row(tag: str, cells: list[str]) -> str:
    spans = [1] * (len(cells) - 1) + [len(_HEADINGS) - len(cells) + 1]
    parts = (f'<{tag} colspan="{span}">{html.escape(cell)}</{tag}>' for cell, span in zip(cells, spans, strict=True))
    return f"<tr>{''.join(parts)}</tr>"
