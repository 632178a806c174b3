#include "comm/collectives/kernel/packet_sum.hpp"
#include "comm/collectives/kernel/run_access.hpp"
#include "kernels/describe.hpp"

namespace tileweft::detail::comm {
namespace {

/// An all-reduce in one hop.
template <DType Type>
struct OneShot {
  using Params = OneShotParams;
  struct Shared {};
  static constexpr int threads = Params::packet_threads + warp_size;
  static constexpr int blocks_per_sm = 1;

  using Access = RunAccess<PacketSum<Type>::count>;
  using Group = PacketSum<Type>::Group;

  TILEWEFT_DEVICE static void run(const Params& params, Shared& /*shared*/) {
    const int first = ptx::block_index() * Params::packet_threads + ptx::thread_index();
    const int stride = ptx::block_count() * Params::packet_threads;
    const bool is_signal_warp = ptx::thread_index() >= Params::packet_threads;
    const bool has_packets = !is_signal_warp && first < params.packets;
    const Access from(Run::all_of(params.from));
    Group own = has_packets ? from.template load<Type>(first) : Group{};
    PacketSum<Type> sum(params.call, params.slot_packets);
    const auto inboxes = sum.nearest_inboxes();
    sum.begin(is_signal_warp);
    if (!has_packets) return;

    const Access to(Run::all_of(params.to));
    for (int index = first; index < params.packets; index += stride) {
      sum.send(inboxes, index, own);
      to.store(index, Access::template rounded<Type>(sum.receive(index)));
      if (index + stride < params.packets) own = from.template load<Type>(index + stride);
    }
  }
};

const KernelTable table{describe<OneShot<DType::f16>>("one_shot_f16"), describe<OneShot<DType::bf16>>("one_shot_bf16"),
                        describe<OneShot<DType::f32>>("one_shot_f32")};

}  // namespace
}  // namespace tileweft::detail::comm
