/* A mixture of experts, an adapter of its two stacks as peft's target_parameters writes it, and the
 * model that a plain loop merges from them. The values are small integers, so every sum is exact.
 */
#ifndef TESTS_SUPPORT_ADAPTED_EXPERTS_H
#define TESTS_SUPPORT_ADAPTED_EXPERTS_H

/* Mixtral and gpt-oss, each with A along either axis of the stacks. */
enum { ADAPTED_EXPERT_KINDS = 4, ADAPTED_EXPERT_LOADS = 7 };

/* Settings that each decide a load's tensors. */
extern const char *const adapted_expert_loads[ADAPTED_EXPERT_LOADS];

/* Writes the folders "model", "adapter" and "merged". */
void write_adapted_experts(int kind);

#endif
