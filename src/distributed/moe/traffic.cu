#include "distributed/moe/params.hpp"
#include "kernels/describe.hpp"
#include "kernels/streaming.hpp"
#include "moe/kernel/elements.hpp"
#include "tileweft/detail/ptx/dependency.hpp"
#include "tileweft/detail/waiter.hpp"

namespace tileweft::detail::distributed {
namespace {

struct ItemKernel : StreamingKernel {
  struct Shared {};

  /// The grid's threads take `count` items in turn.
  TILEWEFT_DEVICE static void for_each_item(std::int64_t count, const auto& action) {
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    TILEWEFT_NO_UNROLL
    for (std::int64_t item = ptx::block_index() * threads + ptx::thread_index(); item < count;
         item += ptx::block_count() * threads)
      action(static_cast<int>(item));
  }

  /// A failed world's rank keeps to its own heap.
  TILEWEFT_DEVICE static std::byte* on_rank(const WorldHandle& world, std::byte* address, int rank) {
    return has_failed(world) ? address : world.on_rank(address, rank);
  }
};

struct StageRoutes : ItemKernel {
  using Params = StageRoutesParams;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    for_each_item(params.table.rows * params.own.top_k(), [&](int number) {
      params.write(number, [&](int token, int slot) { return moe::element_at(params.own.weights, token, slot); });
    });
  }
};

struct CollectIds : ItemKernel {
  using Params = CollectIdsParams;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const auto top_k = static_cast<int>(params.ids.columns);
    const auto max_tokens = static_cast<int>(params.ids.rows) / params.world.size;
    for_each_item(params.ids.rows * top_k, [&](int number) {
      const int token = number / top_k;
      const std::byte* const from =
          on_rank(params.world, params.table.at(0, token, number % top_k), token / max_tokens);
      *reinterpret_cast<int*>(params.ids.at(0, token, number % top_k)) = *reinterpret_cast<const int*>(from);
    });
  }
};

struct AddressRows : ItemKernel {
  using Params = AddressRowsParams;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const auto max_tokens = static_cast<int>(params.tokens.rows);
    for_each_item(params.returned.rows * params.world.size, [&](int number) {
      const int token = number / params.top_k;
      const int rank = token / max_tokens;
      const int row = params.row_of_slot[number];
      if (number == token * params.top_k) params.arrived[token] = 0;
      if (row < 0) return;
      bool is_first = true;
      for (int slot = 0; slot < params.top_k; ++slot) {
        const int other = params.row_of_slot[token * params.top_k + slot];
        is_first = is_first && (other < 0 || other >= row);
      }
      params.sources[row] =
          is_first ? on_rank(params.world, params.tokens.at(0, token % max_tokens, 0), rank) : nullptr;
      params.targets[row] = on_rank(params.world, params.returned.at(0, number - rank * params.returned.rows, 0), rank);
    });
  }
};

const KernelTable table{describe<StageRoutes>("stage_routes"), describe<CollectIds>("collect_ids"),
                        describe<AddressRows>("address_rows")};

}  // namespace
}  // namespace tileweft::detail::distributed
