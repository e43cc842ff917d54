"""Numbers and names as text, for terminals, pages and tables. Names never become markup."""

import re
from base64 import b64encode
from collections.abc import Mapping
from typing import Any

METRIC_NAMES = {
    "fid": "FID",
    "frechet": "Fréchet distance",
    "kid": "KID",
    "inception_score": "Inception Score",
    "classifier_score": "Classifier score",
    "precision": "Precision",
    "recall": "Recall",
    "density": "Density",
    "coverage": "Coverage",
    "lpips_diversity": "LPIPS diversity",
}
LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
LATEX_ESCAPES |= {symbol: f"\\{symbol}" for symbol in "&%$#_{}"}


def format_number(value: float | None, uncertainty: float | None = None) -> str:
    """Format `value` to 4 significant digits, with any `uncertainty`, or as "-" if it is None."""
    if value is None:
        return "-"
    return f"{value:.4g}" + ("" if uncertainty is None else f" ± {uncertainty:.2g}")


def format_metric_table(result: Mapping[str, Any]) -> list[list[str]]:
    """Return an evaluation's metrics beside their real-versus-real baseline, with a header row."""
    baseline = result["floor"] or {}
    columns = {"Score": result}
    if "matched" in baseline:
        counts = f"{baseline['fake_count']:,} against {baseline['real_count']:,}"
        columns |= {f"At {counts}": baseline["matched"], "Real images, same counts": baseline}
    elif baseline:
        columns["Real images"] = baseline
    rows = [["", *columns]]
    for key, name in METRIC_NAMES.items():
        if key in result and not (key == "frechet" and "fid" in result):
            field = "frechet" if key == "fid" else key
            cells = (format_number(c.get(field), c.get(f"{field}_std")) for c in columns.values())
            rows.append([name, *cells])
    return rows


def format_protocol(protocol: Mapping[str, Any]) -> str:
    """Describe how an evaluation's images and features were obtained."""
    preprocessing = [f"crop {protocol['crop']:g}"]
    if protocol.get("resize_mode") == "pad":
        preprocessing.append("padded")
    if protocol.get("background"):
        preprocessing.append(f"composited over {protocol['background']}")
    return (
        f"{protocol['features']} features (weights {protocol['weights'][:12]}), "
        f"{protocol['resolution']} px images ({', '.join(preprocessing)}) resized "
        f"{protocol['resizing']}; {protocol['fake_count']:,} fake against "
        f"{protocol['real_count']:,} real from {protocol['real']} (split: {protocol['split']})"
    )


def format_data_uri(content: bytes, media_type: str = "image/png") -> str:
    """Return a URI that embeds the file `content`."""
    return f"data:{media_type};base64,{b64encode(content).decode()}"


def escape_control_characters(text: str) -> str:
    """Escape the control characters that a terminal would interpret."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], text)


def escape_markdown(value: object) -> str:
    """Return `value` as one line of Markdown that renders as plain text."""
    # An underscore between letters is plain text already.
    special = r"[\\`*\[\]<>|~&$#!]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(str(value).split()))


def escape_latex(value: object) -> str:
    """Return `value` as one line of LaTeX that renders as plain text."""
    return "".join(LATEX_ESCAPES.get(symbol, symbol) for symbol in " ".join(str(value).split()))


def escape_csv_formula(value: object) -> object:
    """Prefix a string that a spreadsheet would evaluate with an apostrophe."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
