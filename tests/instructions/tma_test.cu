#include "tests/instructions/probe.hpp"
#include "tileweft/detail/ptx/atomic.hpp"
#include "tileweft/detail/ptx/clock.hpp"
#include "tileweft/detail/ptx/mbarrier.hpp"
#include "tileweft/detail/ptx/tma.hpp"

namespace tileweft::test {
namespace {

// The words hold a tensor of 2 x 10 x 37 elements in rows of 48, then room for two boxes of 16 x 32.
constexpr int rows = 10;
constexpr int columns = 37;
constexpr int pitch = 48;
constexpr int tensor_words = 2 * rows * pitch;
constexpr int box_words = 16 * 32;

const Words start = table(tensor_words + 2 * box_words, [](int i) { return 1000 + i; });

std::function<void(ProbeParams&)> box_at(Coordinates at) {
  return [at](ProbeParams& params) {
    params.at = at;
    params.map =
        driver::encode_tensor_map(0, {params.words, 4, {columns, rows, 2}, {pitch * 4, rows * pitch * 4}, {32, 16}});
  };
}

/// The tensor's word that a word of the box stands for, or -1 past `row_length` or another edge.
int place_of(int in_box, Coordinates at, int row_length = columns) {
  const int line = in_box / 32;
  const int row = at.outer + line;
  const int column = at.inner + (in_box % 32 ^ line % 8 * 4);
  const bool inside = row >= 0 && row < rows && column >= 0 && column < row_length && at.batch < 2;
  return inside ? (at.batch * rows + row) * pitch + column : -1;
}

struct Boxes {
  alignas(1024) std::array<std::array<std::uint32_t, box_words>, 2> boxes;
  Mbarrier landed;
};

/// Each block writes out the box that it received. Block 0 first changes the tensor's first word.
template <int Blocks>
struct Load : Probe<32, Blocks> {
  using Shared = Boxes;
  TILEWEFT_DEVICE static void run(const ProbeParams& params, Shared& shared) {
    const bool leads = ptx::thread_index() == 0;
    if (leads) ptx::prefetch_map(params.map);
    if (leads) ptx::init(shared.landed, 1);
    ptx::fence_barrier_init();
    ptx::sync_cluster();
    if (leads) ptx::arrive_expecting(shared.landed, sizeof shared.boxes[0]);
    if (leads && ptx::block_index() == 0) {
      params.words[0] = 7;
      ptx::fence_global_for_tma();
      if (Blocks == 1 && params.at.batch != 1) ptx::tma_load(shared.boxes.data(), params.map, params.at, shared.landed);
      if (Blocks == 1 && params.at.batch == 1)
        ptx::tma_load_once(shared.boxes.data(), params.map, params.at, shared.landed);
      if constexpr (Blocks == 2) ptx::tma_load_multicast(shared.boxes.data(), params.map, params.at, shared.landed, 3);
    }
    ptx::wait(shared.landed, 0);
    for (int i = ptx::thread_index(); i < box_words; i += warp_size) {
      params.words[tensor_words + ptx::block_index() * box_words + i] = shared.boxes[0][i];
    }
    ptx::sync_cluster();
  }
};

Words after_load(Coordinates at, int blocks) {
  Words words = start;
  words[0] = 7;
  for (int i = 0; i < blocks * box_words; ++i) {
    const int place = place_of(i % box_words, at);
    words[tensor_words + i] = place < 0 ? 0 : words[place];
  }
  return words;
}

TEST_F(Instruction, TmaLoadArriveExpectingAndFenceGlobal) {
  for (const Coordinates at : {Coordinates{0, 0, 0}, {12, 3, 1}, {-8, -5, 1}, {64, 0, 0}, {0, 0, 2}}) {
    EXPECT_EQ(probe<Load<1>>(start, 1, box_at(at)), after_load(at, 1));
  }
}

TEST_F(Instruction, TmaLoadMulticast) {
  EXPECT_EQ(probe<Load<2>>(start, 2, box_at({8, 2, 1})), after_load({8, 2, 1}, 2));
}

/// Its tensor map has two row dimensions, the second of which gives the row to start from.
struct LoadFromRow : Probe<32> {
  using Shared = Boxes;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    if (ptx::thread_index() == 0) {
      ptx::init(shared.landed, 1);
      ptx::fence_barrier_init();
      ptx::arrive_expecting(shared.landed, sizeof shared.boxes[0]);
      ptx::bulk_prefetch(reinterpret_cast<const std::byte*>(params.words), 48);
      ptx::tma_prefetch_5d(params.map, {0, -12, 3, 0, 1});
      ptx::tma_load_5d(shared.boxes.data(), params.map, {0, -12, 3, 0, 1}, shared.landed);
    }
    ptx::sync_warp();
    ptx::wait(shared.landed, 0);
    for (int i = ptx::thread_index(); i < box_words; i += warp_size)
      params.words[tensor_words + i] = shared.boxes[0][i];
  }
};

TEST_F(Instruction, TmaLoadAndPrefetch5d) {
  Words expected = start;
  for (int i = 0; i < box_words; ++i) expected[tensor_words + i] = i / 32 < 12 ? 0 : start[place_of(i, {0, -9, 1})];
  const auto set_up = [](ProbeParams& params) {
    constexpr std::int64_t row = std::int64_t{pitch} * 4;
    params.map = driver::encode_tensor_map(
        0, {params.words, 4, {columns, rows, rows, 1, 2}, {row, row, 16, rows * row}, {32, 16}, 5});
  };
  EXPECT_EQ(probe<LoadFromRow>(start, 1, set_up), expected);
}

/// Stores a box to each batch, and scribbles on each as soon as its wait allows.
struct Store : Probe<32> {
  using Shared = Boxes;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    for (int i = ptx::thread_index(); i < 2 * box_words; i += warp_size) shared.boxes[i / box_words][i % box_words] = i;
    ptx::fence_shared_for_tma();
    ptx::sync_warp();
    if (ptx::thread_index() != 0) return;
    for (int batch = 0; batch < 2; ++batch) {
      ptx::tma_store(params.map, {params.at.inner, params.at.outer, batch}, &shared.boxes[batch]);
      ptx::tma_commit();
    }
    ptx::tma_wait_until_read<1>();
    for (std::uint32_t& word : shared.boxes[0]) word = 0;
    ptx::tma_wait_until_stored();
    for (std::uint32_t& word : shared.boxes[1]) word = 0;
  }
};

TEST_F(Instruction, TmaStoreCommitWaitAndFenceShared) {
  for (const Coordinates at : {Coordinates{0, 0, 0}, {12, 3, 0}}) {
    Words expected = start;
    for (int i = 0; i < 2 * box_words; ++i) {
      // The row of 37 is written as far as 40, the end of its last 16 bytes.
      const int place = place_of(i % box_words, {at.inner, at.outer, i / box_words}, 40);
      if (place >= 0) expected[place] = i;
    }
    EXPECT_EQ(probe<Store>(start, 1, box_at(at)), expected);
  }
}

/// One block stores a box and signals. The other then copies the box's first word to the word after the signal.
struct StoreAndSignal : Probe<32, 2> {
  using Shared = Boxes;
  TILEWEFT_DEVICE static void run(const Params& params, Shared& shared) {
    auto& signal = *reinterpret_cast<std::uint64_t*>(params.words + tensor_words);
    if (ptx::thread_index() != 0) return;
    if (ptx::block_index() == 1) {
      while (ptx::load_acquire(signal) != 1) ptx::pause(100);
      params.words[tensor_words + 2] = params.words[0];
      return;
    }
    for (std::uint32_t& word : shared.boxes[0]) word = 77;
    ptx::fence_shared_for_tma();
    ptx::tma_store(params.map, {}, shared.boxes.data());
    ptx::tma_commit();
    ptx::tma_wait_until_stored();  // Before a signal.
    ptx::store_release(signal, 1);
  }
};

TEST_F(Instruction, ASignalAfterATmaStoreCoversIt) {
  EXPECT_EQ(probe<StoreAndSignal>(Words(tensor_words + 3), 2, box_at({})).back(), 77);
}

}  // namespace
}  // namespace tileweft::test
