# The assistant recipe for one GPU: SmolLM2-1.7B under LoRA, on all the data. Its settings are common defaults and
# have not been tuned, so start with --dry-run, which measures time and memory on your GPU.
model: HuggingFaceTB/SmolLM2-1.7B
max_length: 768

data:
  demonstrations: databricks/databricks-dolly-15k
  preferences:
    - {path: Anthropic/hh-rlhf, data_dir: helpful-base, split: train}
    - {path: Anthropic/hh-rlhf, data_dir: helpful-online, split: train}
  test_prompts: {path: Anthropic/hh-rlhf, data_dir: helpful-base, split: test}
  max_held_out: 2000

sft:
  batch_size: 32
  lora: true
  learning_rate: 2.0e-4

reward:
  batch_size: 32
  lora: true
  learning_rate: 2.0e-4

ppo:
  max_steps: 200
  batch_size: 128
  replies_per_prompt: 4
  minibatches: 2
  lora: true
  learning_rate: 1.0e-4
  critic_warmup: 5
  max_new_tokens: 256
  temperature: 0.7
  kl_target: 12

evaluate:
  judge: Skywork/Skywork-Reward-V2-Qwen3-0.6B  # a public reward model of another family
