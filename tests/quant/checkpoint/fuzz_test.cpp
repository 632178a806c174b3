#include <cstring>

#include "io/json.hpp"
#include "tests/support/checkpoint_trial.hpp"

// Damages the real checkpoints at random. Each must then be read, or refused with an `Error` of one line.

namespace tileweft::test {
namespace {

namespace fs = std::filesystem;
using detail::Json;
using Files = std::map<std::string, std::string>;

int from_environment(const char* name, int otherwise) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing sets it.
  return value == nullptr ? otherwise : std::stoi(value);
}

template <class Container>
auto any_of(Container& items, Dice& dice) {
  return std::next(items.begin(), dice.between(0, static_cast<int>(items.size()) - 1));
}

void damage_bytes(std::string& bytes, Dice& dice) {
  if (bytes.empty()) return;
  const std::size_t place = any_of(bytes, dice) - bytes.begin();
  const int kind = dice.between(0, 3);
  if (kind == 0) bytes[place] = static_cast<char>(dice.between(0, 255));
  if (kind == 1) bytes.erase(place, dice.pick({1, 8, 100'000}));
  if (kind == 2)
    bytes.insert(place, dice.pick({"\"", "\\", "[", "{", "(", "*", "{9}", "\n", "-", "0", "1e999", "NaN"}));
  if (kind == 3) bytes.insert(place, bytes.substr(any_of(bytes, dice) - bytes.begin(), 20));
}

/// Changes a value or a key anywhere in `json`, which stays well formed.
void damage_value(Json& json, Dice& dice) {
  static const Json values = Json::parse(R"([null, true, false, 0, 1, -1, 3, 4, 8, 64, 0.5, 1e300, 2147483647,
      4294967296, 9223372036854775807, -9223372036854775808, 18446744073709551615, "", "\n", "\u0000", "I8", "I32",
      "I64", "F16", "F32", "F4", "awq", "gptq", "gptq_v2", "auto-round", "compressed-tensors", "channel", "group", ".",
      "re:(.*)*\\d+[^a-z]", "re:(?!.*mlp).", [], [[]], [0], [0, 0], [1, 1, 1, 1, 1, 1, 1, 1, 1], {}, {"a": {}}])");
  Json* parent = &json;
  Json* node = &json;
  while (node->is_structured() && !node->empty() && dice.between(0, 9) != 0) {
    parent = node;
    const bool is_model = node->is_object() && node->contains("quantization_config");
    node = is_model ? &(*node)["quantization_config"] : &*any_of(*node, dice);
  }
  const int kind = dice.between(0, 5);
  if (kind == 0 && parent != node) {
    parent->erase(any_of(*parent, dice));
  } else if (kind == 1 && parent->is_object() && !parent->empty()) {
    std::string key = any_of(*parent, dice).key();
    damage_bytes(key, dice);
    const Json copy = *node;
    (*parent)[key] = copy;
  } else if (kind == 2 && parent->is_object()) {
    (*parent)[dice.pick({"bits", "group_size", "format", "desc_act", "dynamic", "extra_config", "ignore", "text_config",
                         "model_file_base_name", "version", "weights", "targets"})] = *any_of(values, dice);
  } else {
    *node = *any_of(values, dice);
  }
}

/// Gives a tensor another shape or type of the same length, or other contents, so that the file itself stays valid.
void damage_tensor(Json& entry, std::string& data, Dice& dice) {
  if (!entry.contains("data_offsets")) return;
  const std::int64_t begin = entry["data_offsets"][0];
  const std::int64_t bytes = entry["data_offsets"][1].get<std::int64_t>() - begin;
  if (dice.flip()) {
    data[begin + dice.between(0, static_cast<int>(bytes) - 1)] = dice.pick({'\0', '\1', '\x7F', '\x80', '\xFF'});
    return;
  }
  const auto [dtype, size] =
      dice.pick<std::pair<const char*, int>>({{"I8", 1}, {"F16", 2}, {"I32", 4}, {"F32", 4}, {"I64", 8}, {"F4", 1}});
  std::vector<std::int64_t> shape{bytes / size};
  for (int count = dice.pick({0, 1, 1, 1, 2, 9}); count > 0; --count) {
    const int factor = dice.pick({1, 2, 3, 8, 32, 64});
    if (shape[0] % factor != 0) continue;
    shape[0] /= factor;
    shape.push_back(factor);
  }
  entry["dtype"] = dtype;
  entry["shape"] = shape;
}

std::string text_of(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string damaged(const std::string& name, std::string bytes, Dice& dice) {
  const int kind = dice.between(0, 4);
  if (kind == 0) {
    damage_bytes(bytes, dice);
    return bytes;
  }
  if (name.ends_with(".json")) {
    Json json = Json::parse(bytes);
    for (int count = dice.between(1, 3); count > 0; --count) damage_value(json, dice);
    return text_of(json);
  }
  std::uint64_t length = 0;
  std::memcpy(&length, bytes.data(), sizeof length);
  Json header = Json::parse(bytes.substr(sizeof length, length));
  std::string data = bytes.substr(sizeof length + length);
  if (kind == 1) {
    damage_value(header, dice);
  } else {
    damage_tensor(*any_of(header, dice), data, dice);
  }
  return file_of(text_of(header), data);
}

void read_everything(const std::string& folder) {
  const Checkpoint checkpoint(folder);
  for (const LayerInfo& layer : checkpoint.layers()) {
    if (layer.refusal) continue;
    const QuantizedWeight weight = checkpoint.weight(layer.name);
    ASSERT_EQ(weight.sizes(), (Dims{layer.n, layer.k}));
    ASSERT_EQ(std::ssize(values_of(weight.shard_columns({0, 1}))), layer.k);
    ASSERT_EQ(checkpoint.bias(layer.name).has_value(), layer.has_bias);
  }
  for (const Fp8LayerInfo& layer : checkpoint.fp8_layers())
    ASSERT_EQ(std::ssize(checkpoint.fp8_weight(layer.name).codes), layer.n * layer.k);
}

std::map<std::string, Files> read_fixtures() {
  std::map<std::string, Files> checkpoints;
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(fixtures)) {
    const fs::path folder = file.path().parent_path();
    if (!fs::exists(folder / "config.json")) continue;
    checkpoints[folder.filename()][file.path().filename()] =
        (std::ostringstream() << std::ifstream(file.path()).rdbuf()).str();
  }
  return checkpoints;
}

TEST(CheckpointFuzz, ReadsOrRefusesAnyDamage) {
  const std::map<std::string, Files> checkpoints = read_fixtures();
  const int rounds = from_environment("TILEWEFT_FUZZ_ROUNDS", 500);
  Dice dice(from_environment("TILEWEFT_SEED", 0));
  int refused = 0;
  for (int round = 0; round < rounds && !HasFailure(); ++round) {
    const auto& [checkpoint, files] = *any_of(checkpoints, dice);
    const std::string victim = any_of(files, dice)->first;
    SCOPED_TRACE(testing::Message() << "round " << round << ": " << checkpoint << "/" << victim);
    const Scratch folder;
    // With its twin beside it, most damage to a config would only show as a disagreement.
    const bool drops_twin = victim == "config.json" && dice.flip();
    for (const auto& [name, bytes] : files) {
      if (!drops_twin || !name.starts_with("quant"))
        folder.write(name, name == victim ? damaged(name, bytes, dice) : bytes);
    }
    try {
      read_everything(folder.path(""));
    } catch (const Error& error) {
      ++refused;
      const std::string message = error.what();
      EXPECT_TRUE(error.kind() == ErrorKind::file && message.find('\n') == std::string::npos &&
                  message.find(folder.path("")) != std::string::npos)
          << message;
    }
  }
  // Damage that never, or always, got past the first checks would prove little.
  EXPECT_GT(refused, rounds / 5);
  EXPECT_LT(refused, rounds * 4 / 5);
}

}  // namespace
}  // namespace tileweft::test
