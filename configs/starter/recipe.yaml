# Run this with:   rlhf run recipe.yaml
# Check it first:  rlhf run recipe.yaml --dry-run
# Change any key on the command line:  rlhf run recipe.yaml ppo.max_steps=50
# Paths are relative to this file.

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub name or a directory; base and instruct models both work
output_dir: run
seed: 0
format: chat  # or `text`, where the completion continues the prompt
# system_prompt: Answer briefly.
max_length: 512  # tokens of prompt and completion together

# The sample files are model-written and model-labelled. They show the formats, and are too small to improve a model:
# a useful reward model usually takes thousands of preferences.
data:
  # JSON, CSV, xlsx, Parquet or a Hub dataset, in most tools' formats. `rlhf data check FILE` shows how one is read.
  demonstrations: data/demonstrations.jsonl  # {"prompt", "completion"} or {"messages"}
  preferences: data/preferences.jsonl  # {"prompt", "chosen", "rejected"} or {"prompt", "responses", "ranks"}
  prompts: data/prompts.jsonl  # {"prompt"}: the prompts of PPO's rollouts
  test_prompts: data/test_prompts.jsonl  # for the final evaluation; never trained on
  held_out: 0.25  # the validation fraction; the default, 0.1, suits larger files

sft:
  epochs: 1  # 0 skips SFT
  batch_size: 8
  lora: {rank: 16, alpha: 32}  # null trains all weights
  # learning_rate: 5.0e-4

reward:
  # model: distilbert/distilbert-base-uncased  # any decoder or encoder; by default the SFT model
  epochs: 2
  batch_size: 8
  lora: {rank: 16, alpha: 32}

ppo:
  max_steps: 4  # rollouts; a real run takes tens to hundreds
  batch_size: 16  # completions in a rollout; 64 or more for a real run
  max_new_tokens: 48
  kl_coef: 0.05  # higher keeps the model closer to the reference (SFT) model
  # kl_target: 8  # in a real run, set this instead: the KL from the reference model, in nats per completion
  critic: separate  # the value model; `shared` is a value head on the policy, and needs less memory
  lora: {rank: 16, alpha: 32}
  # By default the reward is the trained reward model. It can be a weighted sum:
  # reward:
  #   - trained
  #   - {function: "rewards.py:brevity", weight: 0.5}  # def brevity(prompts, completions, **columns)

evaluate:
  # By default PPO's own reward is the judge, which biases the win rate upward. Name one that is not used in training:
  # judge: {model: HUB_NAME_OR_DIRECTORY, label: POSITIVE_LABEL}
  # judge: "judges.py:my_judge"
  max_prompts: 500

# To collect preferences in a browser:  rlhf annotate recipe.yaml
annotate:
  guidelines: Prefer the response that is right, and then the one that is clearer.
