# Trains the base model SmolLM2-135M as an assistant. Sized for a laptop; docs/assistant.md has the results.
model: HuggingFaceTB/SmolLM2-135M
max_length: 256

data:
  demonstrations: databricks/databricks-dolly-15k
  preferences: {path: Anthropic/hh-rlhf, data_dir: helpful-base, split: train}
  test_prompts: {path: Anthropic/hh-rlhf, data_dir: helpful-base, split: test}
  held_out: 0.2  # human labels are noisy, so validation accuracy needs many pairs
  max_held_out: 800

sft:
  max_steps: 120
  learning_rate: 1.5e-4

reward:
  model: HuggingFaceTB/SmolLM2-135M-Instruct  # on few pairs, better than fully fine-tuning the SFT model
  max_steps: 180
  lora: true
  learning_rate: 5.0e-4

ppo:
  max_steps: 40
  batch_size: 64
  replies_per_prompt: 4  # prefix sharing: one prefill for a prompt's completions
  lora: true
  learning_rate: 4.0e-4
  max_new_tokens: 128
  temperature: 0.7
  kl_target: 12

evaluate:
  # By default the reward model is also the judge. assistant-judge.yaml trains an independent one.
  max_prompts: 400
