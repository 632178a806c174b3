#pragma once

// The only code that is compiled for x86-64-v3. Call it after `require_usable`.

namespace tileweft::detail::cpu {

/// The tile product: sums (rows x columns) += a (rows x depth) * b (columns x depth)^T, all dense and row-major.
void multiply_add(const float* a, const float* b, float* sums, int rows, int columns, int depth);

/// sums (rows x columns) += weights (rows x depth) * values (depth x columns).
void combine_rows(const float* weights, const float* values, float* sums, int rows, int columns, int depth);

/// Makes each value exp((value - base) * factor), and returns their sum.
float exponentiate(float* values, int count, float base, float factor);

/// Tries eight ways to round `values` to 4-bit codes. In way `i`, a value times `factors[i]` plus `zeros[i]` goes to
/// the nearest code. `losses[i]` gets the squared length of the errors, plus `penalty` times the squared length of
/// their part that is parallel to the values.
void rounding_losses(const float* values, int count, const float* factors, const float* zeros, float penalty,
                     float* losses);

void widen_f16(const void* from, float* to, int count);
void widen_bf16(const void* from, float* to, int count);

}  // namespace tileweft::detail::cpu
