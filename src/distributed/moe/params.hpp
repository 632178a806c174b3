#pragma once

#include "moe/slots.hpp"
#include "tileweft/detail/segment.hpp"

// Every rank sorts the slots of all ranks, so no counts are exchanged. Token t of rank r is token r * max_tokens + t of
// the world, and the tokens that a rank lacks have invalid ids.

namespace tileweft::detail::distributed {

/// Writes this rank's routes as a table of words, [max_tokens, 2 top_k]: the ids, and then the weights as floats.
struct StageRoutesParams {
  moe::Slots own;
  Matrix table;
  /// For each of this rank's slots, where its result will return: at its number, unless it is `invalid`.
  int* returned_rows;

  TILEWEFT_ANYWHERE void write(int number, const auto& weight_of) const {
    const int token = number / own.top_k();
    const int slot = number % own.top_k();
    const bool exists = token < own.tokens();
    *reinterpret_cast<int*>(table.at(0, token, slot)) =
        exists ? *reinterpret_cast<const int*>(own.ids.at(0, token, slot)) : -1;
    *reinterpret_cast<float*>(table.at(0, token, own.top_k() + slot)) =
        exists && own.weights.data != nullptr ? weight_of(token, slot) : 0;
    if (exists) returned_rows[number] = own.expert_of(token, slot) == moe::invalid ? moe::invalid : number;
  }
};

/// Fills `ids` from the tables in all heaps.
struct CollectIdsParams {
  WorldHandle world;
  Matrix table;
  Matrix ids;
};

/// Finds where each row's token lies, and where its result goes. Only a token's first row fetches it.
struct AddressRowsParams {
  WorldHandle world;
  Matrix tokens;    ///< In the heap, [max_tokens, H].
  Matrix returned;  ///< In the heap, [max_tokens * top_k, H].
  int top_k;
  const int* row_of_slot;
  std::byte** sources;
  std::byte** targets;
  int* arrived;  ///< For each token. It is cleared.
};

}  // namespace tileweft::detail::distributed
