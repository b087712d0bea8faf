# A judge for the assistant recipe: a reward model on another backbone, from pairs that the recipe never reads.
#   rlhf reward assistant-judge
#   rlhf run assistant evaluate.judge=runs/assistant-judge/reward/model
model: HuggingFaceTB/SmolLM2-135M
max_length: 256

data:
  preferences: {path: Anthropic/hh-rlhf, data_dir: helpful-rejection-sampled, split: train}
  test_prompts: {path: Anthropic/hh-rlhf, data_dir: helpful-base, split: test}  # excluded from its training data

reward:
  model: cross-encoder/ms-marco-MiniLM-L6-v2
  max_steps: 1000
  learning_rate: 5.0e-5
