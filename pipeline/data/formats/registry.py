"""The schemas, in order of precedence. To add a format, write its parser and list it in `SCHEMAS`."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property

from pipeline.data.formats import completions, open_webui, preferences, side_by_side
from pipeline.data.formats.prompts import PROMPT_FIELDS, is_open_conversation
from pipeline.data.formats.row import Row
from pipeline.data.records import Demonstration, Preference, RatedCompletion, Record


@dataclass(frozen=True)
class Schema:
    """`fields` lists the required fields, with `|` between alternatives. `condition` separates overlapping schemas."""

    name: str
    kind: type[Record]
    fields: str
    parse: Callable[[Row], Record | Sequence[Record]]
    condition: Callable[[Row], bool] | None = None

    @cached_property
    def required_fields(self) -> list[list[str]]:
        return [field.split("|") for field in self.fields.split()]

    def find_missing_field(self, fields: Set[str]) -> str | None:
        return next((names[0] for names in self.required_fields if fields.isdisjoint(names)), None)

    def count_fields(self, fields: Set[str]) -> int:
        """Return how many of `fields` this schema can read. Alternatives to each other count once."""
        return len({min(matches) for names in self.required_fields if (matches := fields & set(names))})


_PROMPT = "|".join(PROMPT_FIELDS)
_VERDICT = "|".join(side_by_side.VERDICT_FIELDS)
_SIDE_BY_SIDE = f"response_a|response_0|response_1 response_b|response_1|response_2 {_VERDICT}"
_ARENA_CSV = f"response_a response_b winner_model_a|{_VERDICT} winner_model_b|{_VERDICT}"
_MS_SWIFT = "rejected messages|completion"
_RATED = "score|label|rank|thumbs_down completion|messages|text"

SCHEMAS = [
    Schema("ranking", Preference, "responses ranks|scores", preferences.parse_ranking),
    Schema("verdict-vector", Preference, "responses winner", side_by_side.parse_verdict_vector),
    Schema("arena-csv", Preference, _ARENA_CSV, side_by_side.parse_arena_csv, side_by_side.has_one_hot_verdict),
    Schema("arena", Preference, "conversation_a conversation_b winner", side_by_side.parse_side_by_side),
    Schema("side-by-side", Preference, _SIDE_BY_SIDE, side_by_side.parse_side_by_side),
    Schema("two-scores", Preference, "response_a response_b score_a score_b", preferences.parse_scored_pair),
    Schema("anthropic-hh", Preference, "chosen rejected", preferences.parse_transcript_pair, preferences.is_transcript),
    Schema("pairs", Preference, "chosen rejected", preferences.parse_pair),
    Schema("openai-preference", Preference, "preferred_output non_preferred_output input", preferences.parse_openai),
    Schema("ms-swift", Preference, _MS_SWIFT, preferences.parse_ms_swift, preferences.has_rejected_response),
    Schema("shp", Preference, "human_ref_a human_ref_b labels history", preferences.parse_shp),
    Schema("summary-choice", Preference, "summaries choice info", preferences.parse_summary_choice),
    Schema("ultrafeedback", Preference, f"completions {_PROMPT}", preferences.parse_ultrafeedback),
    Schema("oasst", Preference, "message_tree_id prompt", preferences.parse_message_tree),
    Schema("nectar", Preference, f"answers {_PROMPT}", preferences.parse_nectar, preferences.has_ranked_answers),
    Schema("open-webui", RatedCompletion, "snapshot", open_webui.parse_feedback, open_webui.is_feedback),
    Schema("rated", RatedCompletion, _RATED, completions.parse_rated_completion),
    Schema("completion", Demonstration, "completion", completions.parse_demonstration, completions.uses_completion),
    Schema("open-conversation", Record, "messages", completions.parse_prompt_record, is_open_conversation),
    Schema("conversation", Demonstration, "messages", completions.parse_conversation),
    Schema("prompt", Record, _PROMPT, completions.parse_prompt_record),
    Schema("text", Demonstration, "text", completions.parse_demonstration),
    Schema("text", Record, "text", completions.parse_text_prompt),
]

FIELDS = {"context", "system", "history", "all_bad", "margin", "annotator", "labelled_by", "winner_tie", "images"}
"""Every field that a `columns` mapping can set: these optional fields, and the required ones."""
FIELDS |= {"group", "turn", "reasoning_content"}
FIELDS |= {name for schema in SCHEMAS for names in schema.required_fields for name in names}
