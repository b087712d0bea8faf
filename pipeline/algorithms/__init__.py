"""PPO, REINFORCE, RLOO and GRPO: rollouts, advantages, losses, KL control and early stopping."""
