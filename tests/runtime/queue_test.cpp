#include "copy/copy.hpp"
#include "runtime/device.hpp"
#include "tests/support/devices.hpp"

namespace tileweft::test {
namespace {

using namespace detail;

using Queues = OnGpuFrom<Tier::sm70>;

TEST_F(Queues, GiveEachSmOneBlockUnderALimit) {
  const int sms = processor_count(gpu);
  EXPECT_EQ((Queue{.device = gpu, .processors = sms}.most_blocks(4)), 4 * sms);
  EXPECT_EQ((Queue{.device = gpu, .processors = sms - 1}.most_blocks(4)), sms - 1);
}

TEST_F(Queues, KnowWhoseWorkCameLastInAGraph) {
  if (!capabilities_of(gpu_tier()).has_pdl) GTEST_SKIP() << "no kernel starts early";
  const auto stream = driver::create_stream(gpu.index);
  const Queue queue{.device = gpu, .stream = stream.get()};
  const Memory memory = allocate(gpu, 32);
  const Matrix rows{memory.get(), DType::bf16, 1, 2, 8, 0, 8, 1};
  const auto fill = [&] { driver::fill(gpu.index, memory.get(), std::byte{0}, 32, stream.get()); };
  fill();
  EXPECT_FALSE(queue.follows_foreign_work()) << "outside a graph, it cannot be known";
  driver::capture(gpu.index, stream.get(), [&] {
    fill();
    EXPECT_TRUE(queue.follows_foreign_work());
    copy_matrix(queue, rows.row_slice({0, 1}), rows.row_slice({1, 2}));
    EXPECT_FALSE(queue.follows_foreign_work());
    fill();
    EXPECT_TRUE(queue.follows_foreign_work());
  })();
  driver::synchronize(gpu.index, stream.get());
}

}  // namespace
}  // namespace tileweft::test
