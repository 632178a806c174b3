#include "gemm/grouped/kernel/listing.hpp"
#include "gemm/grouped/params.hpp"
#include "kernels/describe.hpp"
#include "tileweft/detail/ptx/dependency.hpp"

namespace tileweft::detail::grouped {
namespace {

/// One block checks the groups' ends, and lists the groups.
struct ListGroups {
  using Params = ListParams;
  static constexpr int threads = Params::threads;
  static constexpr int blocks_per_sm = 1;
  using Shared = BlockScan<threads>::Shared;

  /// The rows after the last group count as one more group.
  TILEWEFT_DEVICE static GroupRows rows_of(const Params& params, int group) {
    const auto end_of = [&](int index) {
      if (index < 0 || index >= params.list.groups) return index < 0 ? 0 : params.rows;
      return *reinterpret_cast<const int*>(params.ends.at(0, 0, index));
    };
    return {end_of(group - 1), end_of(group)};
  }

  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    ptx::wait_for_earlier_kernel();
    ptx::let_next_kernel_start();
    const GroupList& list = params.list;
    bool rises = true;
    for (int group = ptx::thread_index(); group <= list.groups; group += threads) {
      const GroupRows rows = rows_of(params, group);
      rises = rises && rows.begin <= rows.end;
    }
    const bool is_valid = ptx::all_in_block(rises);
    BlockScan<threads> tiles(shared);
    for (int first = 0; first <= list.groups; first += threads) {
      const int group = first + ptx::thread_index();
      const GroupRows rows = is_valid ? rows_of(params, group) : GroupRows{0, group == 0 ? params.rows : 0};
      if (group < list.groups) list.rows[group] = is_valid ? rows : GroupRows{nan_group, nan_group};
      const int owner = group < list.groups ? group : zero_group;
      if (list.bands != nullptr) list_row_tiles(list, tiles, is_valid ? owner : nan_group, rows);
    }
  }
};

const KernelTable table{describe<ListGroups>("list_groups")};

}  // namespace
}  // namespace tileweft::detail::grouped
