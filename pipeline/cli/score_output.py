"""Text output of `rlhf score`."""

from pipeline.rewards.pairwise_metrics import describe_accuracy
from pipeline.utils.logging import DIM, log_heading, logger, truncate_text
from pipeline.workflow.score import ScoreResult


def print_score(result: ScoreResult) -> None:
    log_heading(f"Accuracy {describe_accuracy(result, result['pairs'])}.")
    if result["trained_on"]:
        logger.warning(f"The model was trained on {', '.join(result['trained_on'])}, so these metrics are inflated.")
    if result["accuracy_high"] < 0.5:
        logger.warning("Accuracy is significantly below 50%: the model's scores or the labels may be inverted.")
    elif result["accuracy_low"] <= 0.5:
        logger.warning("Accuracy is not significantly above 50%: too few pairs, or the model does not fit this data.")
    logger.info(f"Always choosing the longer response has accuracy {result['longer_wins']:.1%}.")
    if "length_controlled_accuracy" in result:
        logger.info(f"Length-controlled accuracy: {result['length_controlled_accuracy']:.1%}.")
    shorter_won = result["shorter_won"]
    if shorter_won["pairs"]:
        logger.info(f"Accuracy where the shorter response won: {describe_accuracy(shorter_won, shorter_won['pairs'])}.")
    if result["length_correlation"] is not None:
        logger.info(f"Correlation of score with length, within prompts: {result['length_correlation']:+.2f}.")

    log_heading(f"Expected calibration error: {100 * result['calibration_error']:.1f} percentage points.")
    for row in result["calibration"]:
        logger.info(f"  confidence {row['confidence']:6.1%}, accuracy {row['accuracy']:6.1%} on {row['pairs']} pairs")

    if result["mistakes"]:
        log_heading("Most confident mistakes")
    for mistake in result["mistakes"]:
        logger.info(f"{mistake['place']}, confidence {mistake['confidence']:.0%}: {truncate_text(mistake['prompt'])}")
        logger.info(f"      preferred: {truncate_text(mistake['preferred'])}", extra=DIM)
        logger.info(f"  scored higher: {truncate_text(mistake['scored_higher'])}", extra=DIM)
