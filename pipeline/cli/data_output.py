"""The text output of `rlhf data check` and `rlhf data convert`."""

from pipeline.cli.output import print_styled
from pipeline.data.formats.row import normalize_name
from pipeline.data.load_report import SkipSummary, describe_skips
from pipeline.data.records import to_messages
from pipeline.utils.logging import truncate_text
from pipeline.utils.text_files import WINDOWS_ENCODING
from pipeline.workflow.inspect_data import CanonicalRecord, DataCounts, DataSummary, TokenizationSummary

_MAX_LISTED_ITEMS = 10
_MAX_TEXT_LENGTH = 400


def _print_field(label: str, value: object) -> None:
    print_styled([(f"{label:<17} {value}", "")])


def _print_heading(text: str) -> None:
    print_styled([])
    print_styled([(text, "bold")])


def _format_percentiles(percentiles: dict[str, int]) -> str:
    return ", ".join(f"{name} {value}" for name, value in percentiles.items())


def _print_skips(skipped_count: int, skips: list[SkipSummary], show_file_names: bool = False) -> None:
    _print_field("Skipped", skipped_count)
    for skip in skips:
        prefix = f"{skip['file']}: " if show_file_names else ""
        _print_field("", prefix + describe_skips(skip["reason"], skip["places"], _MAX_LISTED_ITEMS))


def print_counts(counts: DataCounts) -> None:
    files = counts["files"]
    for file in files[:_MAX_LISTED_ITEMS]:
        encoding = "Windows-1252" if file["encoding"] == WINDOWS_ENCODING else file["encoding"]
        _print_field("File", f"{file['name']} ({', '.join(filter(None, [file['container'], encoding]))})")
    if len(files) > _MAX_LISTED_ITEMS:
        _print_field("", f"and {len(files) - _MAX_LISTED_ITEMS} more")
    if counts["other_splits"]:
        _print_field("Other splits", truncate_text(", ".join(counts["other_splits"]), _MAX_TEXT_LENGTH) + " (not read)")
    _print_field("Kind", counts["kind"])
    _print_field("Format", counts["format"])
    fields = {column: field for file in files for column, field in file["fields"].items()}
    names = [column if normalize_name(column) == field else f"{column} as {field}" for column, field in fields.items()]
    _print_field("Fields read", ", ".join(names))
    if unused := dict.fromkeys(name for file in files for name in file["unused_fields"]):
        _print_field("Not used", truncate_text(", ".join(unused), _MAX_TEXT_LENGTH))
    _print_field("Rows", counts["rows"])
    _print_field("Kept", f"{counts['kept']} {counts['kind']}")
    _print_skips(counts["skipped"], counts["skips"], show_file_names=len(files) > 1)


def _print_example(example: CanonicalRecord) -> None:
    _print_heading("Example")
    for turn in example.get("messages") or to_messages(example["prompt"]):
        label = f"{turn['role']} (untrained)" if turn.get("weight") == 0 else turn["role"]
        _print_field(label, truncate_text(turn["content"], _MAX_TEXT_LENGTH))
    for rank, response in sorted(zip(example.get("ranks", ()), example.get("responses", ()), strict=True)):
        _print_field(f"rank {rank}", truncate_text(response, _MAX_TEXT_LENGTH))
    if "completion" in example:
        _print_field("completion", truncate_text(example["completion"], _MAX_TEXT_LENGTH))


def _print_tokenization(summary: TokenizationSummary) -> None:
    _print_heading(f"Tokenized for {summary['name']}")
    _print_field("Tokens", _format_percentiles(summary["tokens"]))
    counts = f"{summary['cut_prompts']} in the prompt, {summary['cut_replies']} in a completion"
    _print_field("Truncated", f"{summary['cut']} to fit {summary['max_length']} tokens: {counts}")
    _print_skips(summary["skipped"], summary["skips"])
    _print_field("Example", "trained tokens are in [[double brackets]]")
    for segments in summary["example"]:
        print_styled((f"[[{run['text']}]]", "green") if run["trained"] else (run["text"], "dim") for run in segments)


def print_summary(summary: DataSummary) -> None:
    print_counts(summary)
    _print_field("Duplicates", f"{summary['duplicates']} (kept)" if summary["duplicates"] else 0)
    if "pairs" in summary:
        _print_field("Pairs", f"{summary['pairs']} strict, {summary['ties']} tied")
        _print_field("Contradictions", f"{summary['contradictions']} pairs are labeled both ways")
        if summary["pairs"]:
            _print_field("Longer wins", f"{summary['longer_wins']:.1%} of strict pairs")
    for name, percentiles in summary["characters"].items():
        label = "Prompt length" if name == "prompt" else "Completion length"
        _print_field(label, f"{_format_percentiles(percentiles)} characters")
    example = summary["example"]
    is_prompt = summary["kind"] == "prompts"
    _print_example({"prompt": example["prompt"]} if is_prompt else example)
    if is_prompt and len(example) > 1:
        hint = summary["files"][0]["mapping_hint"]
        _print_heading(f"Other columns are passed to reward functions, but may be completions. {hint}")
    if "model" in summary:
        _print_tokenization(summary["model"])
