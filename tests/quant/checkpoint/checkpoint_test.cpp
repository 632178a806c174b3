#include "tests/support/checkpoint_trial.hpp"

namespace tileweft::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

std::string index_of(const std::string& codes, const std::string& rest) {
  return R"({"weight_map": {"a.layer.qweight": ")" + codes + R"(", "a.layer.scales": ")" + rest +
         R"(", "a.layer.qzeros": ")" + rest + R"("}})";
}

/// Replaces the trial's file with two, across which its layer lies.
void split(CheckpointTrial& trial, const std::string& codes, const std::string& rest) {
  trial.remove("model.safetensors");
  StoredTensors first;
  first.insert(trial.tensors.extract("a.layer.qweight"));
  trial.folder.write(codes, file_of(first));
  trial.folder.write(rest, file_of(trial.tensors));
}

TEST(Checkpoint, ListsItsLayersInOrder) {
  CheckpointTrial trial(QuantFormat::gptq, {.n = 12, .k = 200, .act_order = true});
  for (const char* name : {"a.10", "a.2"}) {
    trial.tensors.merge(layer_tensors(name, PlainWeight::trained({}, trial.dice), QuantFormat::gptq));
  }
  trial.tensors["a.layer.bias"] = StoredTensor::of("F32", {12}, std::vector<float>(12));
  trial.save();
  using testing::FieldsAre;
  EXPECT_THAT(
      trial.open().layers(),
      ElementsAre(FieldsAre("a.2", QuantFormat::gptq, 8, 128, 128, false, false, std::nullopt, testing::SizeIs(3)),
                  FieldsAre("a.10", QuantFormat::gptq, 8, 128, 128, false, false, std::nullopt, testing::SizeIs(3)),
                  FieldsAre("a.layer", QuantFormat::gptq, 12, 200, 128, true, true, std::nullopt,
                            ElementsAre("a.layer.qweight", "a.layer.scales", "a.layer.qzeros", "a.layer.g_idx",
                                        "a.layer.bias"))));
  EXPECT_TRUE(trial.is_read());
}

TEST(Checkpoint, ReadsAnyPartOfALayer) {
  for (const QuantFormat format : {QuantFormat::gptq, QuantFormat::awq, QuantFormat::compressed_tensors}) {
    for (const bool act_order : {false, format != QuantFormat::awq}) {
      CheckpointTrial trial(format, {.n = 40, .k = 320, .act_order = act_order});
      const Checkpoint checkpoint = trial.open();
      for (int round = 0; round < 40; ++round) {
        const Range outputs = random_range(40, trial.dice);
        const Range inputs = random_range(320, trial.dice);
        ASSERT_EQ(values_of(checkpoint.weight("a.layer", {outputs, inputs})), trial.plain.values(outputs, inputs));
      }
      EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.weight("a.layer", {.inputs = Range{0, 321}}); },
                          "inputs are 0 to 321, but must be within 0 to 320"));
    }
  }
}

TEST(Checkpoint, ReadsNoScaleOutsideThePart) {
  CheckpointTrial trial;
  trial.tensors["a.layer.scales"].bytes.replace(0, 2, "\xff\xff");  // NaN, for the first output and group.
  trial.save();
  EXPECT_TRUE(trial.is_refused("must be finite"));
  EXPECT_EQ(values_of(trial.open().weight("a.layer", {.outputs = Range{8, 16}})),
            trial.plain.values({8, 16}, {0, 192}));
  EXPECT_EQ(values_of(trial.open().weight("a.layer", {.inputs = Range{128, 192}})),
            trial.plain.values({0, 16}, {128, 192}));
}

TEST(Checkpoint, OpensAModelThatIsNotQuantised) {
  CheckpointTrial trial;
  trial.tensors = {{"head.weight", StoredTensor::of("F32", {1, 2}, std::vector<float>{1, 2})}};
  trial.save();
  trial.folder.write("config.json", "{}");
  EXPECT_THAT(trial.open().layers(), testing::IsEmpty());
  EXPECT_EQ(trial.open().tensor("head.weight").sizes, (Dims{1, 2}));
  EXPECT_TRUE(trial.is_refused("none is quantised"));
  trial.folder.write("model.safetensors", file_of({}));
  EXPECT_TRUE(trial.is_refused("hold no tensor"));
}

TEST(Checkpoint, GivesAlignedViewsOfOtherTensors) {
  CheckpointTrial trial;
  trial.tensors["a.layer.bias"] = StoredTensor::of("F32", {16}, std::vector<float>(16, 3));
  trial.tensors["head.weight"] = StoredTensor::of("F32", {1, 2}, std::vector<float>{1, 2});
  trial.save();
  const Checkpoint checkpoint = trial.open();
  const ConstTensor head = checkpoint.tensor("head.weight");
  ASSERT_EQ(reinterpret_cast<std::uintptr_t>(head.data) % 4, 0);
  EXPECT_EQ(head.sizes, (Dims{1, 2}));
  EXPECT_EQ(static_cast<const float*>(head.data)[1], 2);
  EXPECT_EQ(checkpoint.tensor("head.weight").data, head.data);
  EXPECT_EQ(static_cast<const float*>(checkpoint.bias("a.layer").value_or(head).data)[0], 3);
  EXPECT_TRUE(checkpoint.contains("head.weight"));
  EXPECT_FALSE(checkpoint.contains("head"));
  EXPECT_FALSE(CheckpointTrial().open().bias("a.layer"));

  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.tensor("x"); }, R"(has no tensor "x")", ErrorKind::file));
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.weight("head"); }, "is not quantised", ErrorKind::file));
  EXPECT_TRUE(refuses([&] { std::ignore = checkpoint.weight("x"); }, R"(such as "a.layer")", ErrorKind::file));
}

TEST(Checkpoint, ReadsALayerThatStraddlesFiles) {
  CheckpointTrial trial;
  split(trial, "1.safetensors", "2.safetensors");
  trial.folder.write("._1.safetensors", "not a model");
  EXPECT_TRUE(trial.is_read());
  for (const std::string& index :
       {index_of("1.safetensors", "2.safetensors"), index_of("2.safetensors", "1.safetensors"),
        index_of("old-1", "old-2"), std::string(R"({"weight_map": {"a.layer.weight": "old"}})")}) {
    trial.folder.write("model.safetensors.index.json", index);
    EXPECT_TRUE(trial.is_read()) << index;
  }
  trial.folder.write("model.safetensors.index.json", index_of("1.safetensors", "2.safetensors"));
  trial.remove("1.safetensors");
  EXPECT_TRUE(
      trial.is_refused(R"(1.safetensors is missing; model.safetensors.index.json puts tensor "a.layer.qweight")"));
  trial.folder.write("model.safetensors.index.json", index_of("2.safetensors", "2.safetensors"));
  EXPECT_TRUE(trial.is_refused("lists 1 tensors whose names end in .qweight, but its files hold only 0"));
}

/// The bytes of a file with other weights under the same names.
std::string rival_of(CheckpointTrial& trial) {
  return file_of(layer_tensors("a.layer", PlainWeight::trained(trial.plain.spec, trial.dice), QuantFormat::gptq));
}

TEST(Checkpoint, ChoosesTheFilesThatTransformersWould) {
  CheckpointTrial trial;
  fs::create_directory(trial.folder.path("checkpoint-500"));
  for (const char* name :
       {"model.fp16.safetensors", "model (1).safetensors", "._model.safetensors", "consolidated.safetensors",
        "old.safetensors", "pytorch_model.bin", "checkpoint-500/model.safetensors"}) {
    trial.folder.write(name, rival_of(trial));
  }
  trial.folder.write("model.safetensors.index.json", index_of("old.safetensors", "old.safetensors"));
  EXPECT_TRUE(trial.is_read());
  split(trial, "1.safetensors", "2.safetensors");
  trial.folder.write("model.safetensors.index.json", index_of("1.safetensors", "2.safetensors"));
  EXPECT_TRUE(trial.is_read());
  fs::rename(trial.folder.path("model.safetensors.index.json"), trial.folder.path("own.safetensors.index.json"));
  EXPECT_TRUE(trial.is_refused("pytorch_model.bin, but only safetensors files are read"));
  trial.remove("pytorch_model.bin");
  EXPECT_TRUE(trial.is_read());
  trial.folder.write("old.safetensors.index.json", index_of("old.safetensors", "old.safetensors"));
  EXPECT_TRUE(trial.is_refused("own.safetensors.index.json each list a model"));
  trial.folder.write("model.safetensors", rival_of(trial));
  trial.folder.write(
      "config.json",
      R"({"transformers_weights": "own.safetensors.index.json", "quantization_config": {"bits": 4, "group_size": 128}})");
  EXPECT_TRUE(trial.is_read());
}

TEST(Checkpoint, NeverTakesAnotherModelFromASubfolder) {
  for (const std::string folder : {"checkpoint-500", "part"}) {
    const CheckpointTrial trial;
    fs::create_directory(trial.folder.path(folder));
    fs::rename(trial.folder.path("model.safetensors"), trial.folder.path(folder + "/model.safetensors"));
    EXPECT_TRUE(folder == "part" ? trial.is_read() : trial.is_refused("if the model is in a sub-folder, open that"));
    trial.folder.write("weights.pt", "");
    EXPECT_TRUE(trial.is_refused("weights.pt, but only safetensors"));
    trial.folder.write("model.safetensors", file_of({{"a.layer.weight", trial.tensors.at("a.layer.scales")}}));
    EXPECT_TRUE(trial.is_refused("end in .qweight, but " + trial.folder.path("model.safetensors") + " has none"));
  }
}

TEST(Checkpoint, NoticesAMissingShardWithoutAnIndex) {
  CheckpointTrial trial;
  split(trial, "model-00001-of-00003.safetensors", "model-00003-of-00003.safetensors");
  EXPECT_TRUE(trial.is_refused("only 2 of the 3 shards"));
  trial.folder.write("model-00002-of-00003.safetensors", file_of(trial.tensors));  // Equal copies do no harm.
  EXPECT_TRUE(trial.is_read());
}

TEST(Checkpoint, LeavesOutAnAdapterOnlyWhenItIsGivenTheFiles) {
  const CheckpointTrial trial;
  trial.folder.write("adapter_config.json", "{}");
  EXPECT_TRUE(trial.is_refused("adapter_config.json describes an adapter"));
  EXPECT_EQ(values_of(trial.open({.files = {"model.safetensors"}}).weight("a.layer")), trial.plain.values());
}

TEST(Checkpoint, RefusesALayerWithATensorThatItDoesNotKnow) {
  const StoredTensor extra = StoredTensor::of("F32", {16}, std::vector<float>(16));
  for (const std::string name : {"a.layer.spinquant_r1_size", "a.layer.lora_A.weight", "a.layer.input_scale"}) {
    CheckpointTrial trial;
    trial.tensors[name] = extra;
    trial.save();
    EXPECT_TRUE(trial.is_refused("it has the tensor \"" + name));
    EXPECT_TRUE(trial.open().layers()[0].refusal);
  }
  CheckpointTrial trial(QuantFormat::awq);
  trial.tensors.merge(layer_tensors("b.base_layer", trial.plain, QuantFormat::awq));
  trial.tensors.insert({{"b.lora_A.weight", extra}, {"a.layer_norm.weight", extra}, {"a.act.scales", extra}});
  trial.save();
  EXPECT_TRUE(trial.is_read());
  EXPECT_TRUE(refuses([&] { std::ignore = trial.open().weight("b.base_layer"); }, "b.lora_A.weight", ErrorKind::file));
  EXPECT_TRUE(refuses([&] { std::ignore = trial.open().layers(); }, "scales of an activation", ErrorKind::file));
}

TEST(Checkpoint, FindsFilesInSubfoldersAndBehindLinks) {
  CheckpointTrial trial;
  fs::create_directory(trial.folder.path("part"));
  split(trial, "part/1.safetensors", "part/2.safetensors");
  EXPECT_TRUE(trial.is_read());

  const Scratch blobs;
  trial.folder.write("model.safetensors.index.json", index_of("part/1.safetensors", "./part/2.safetensors"));
  for (const std::string name : {"part/1.safetensors", "config.json", "model.safetensors.index.json"}) {
    const std::string blob = blobs.path(std::to_string(name.size()));
    fs::rename(trial.folder.path(name), blob);
    fs::create_symlink(blob, trial.folder.path(name));
  }
  EXPECT_TRUE(trial.is_read());
}

TEST(Checkpoint, RefusesAnIndexThatLeavesTheFolder) {
  const CheckpointTrial trial;
  trial.remove("model.safetensors");
  for (const std::string& path :
       std::vector<std::string>{trial.folder.path("model.safetensors"), "../model.safetensors", "a/../../b", "",
                                "model.safetensors\\u0000x"}) {
    trial.folder.write("model.safetensors.index.json", index_of(path, "model.safetensors"));
    EXPECT_TRUE(trial.is_refused(R"(puts tensor "a.layer.qweight" in ")" + path + R"(", which is not a path inside)"));
  }
}

TEST(Checkpoint, TakesOneOfTwoModelsOnlyWhenToldWhich) {
  const CheckpointTrial trial;
  fs::rename(trial.folder.path("model.safetensors"), trial.folder.path("gptq_model-4bit-128g.safetensors"));
  EXPECT_TRUE(trial.is_read());
  Dice dice(9);
  trial.folder.write("a.safetensors", file_of(layer_tensors("a.layer", {trial.plain.spec, dice}, QuantFormat::gptq)));
  EXPECT_TRUE(trial.is_refused("with different contents"));
  trial.configure(R"({"bits": 4, "group_size": 128, "model_file_base_name": "gptq_model-4bit-128g"})");
  EXPECT_TRUE(trial.is_read());
  fs::rename(trial.folder.path("a.safetensors"), trial.folder.path("model.safetensors"));
  EXPECT_TRUE(trial.is_refused("is in both"));  // transformers and AutoGPTQ would each read another.
}

TEST(Checkpoint, NamesWhatAFolderLacks) {
  const CheckpointTrial trial;
  const std::string bytes = file_of(trial.tensors);
  trial.folder.write("model.safetensors", bytes.substr(0, bytes.size() - 1));
  EXPECT_TRUE(
      trial.is_refused(R"(model.safetensors is not a valid safetensors file: it is truncated: tensor "a.layer.)"));
  trial.folder.write("model.safetensors", file_of({}));
  EXPECT_TRUE(trial.is_refused("hold no tensor"));
  trial.remove("model.safetensors");
  EXPECT_TRUE(trial.is_refused("has no safetensors file"));
  trial.save();
  trial.folder.write("config.json", R"({"quantization_config": null})");
  EXPECT_TRUE(trial.is_refused("no config.json with a quantization_config"));
  EXPECT_TRUE(refuses([&] { Checkpoint(trial.folder.path("config.json")); }, "not a folder", ErrorKind::file));
  EXPECT_TRUE(refuses([&] { Checkpoint(trial.folder.path("x")); }, "No such file", ErrorKind::file));
}

TEST(Checkpoint, NamesTheLayerAndFileOfAMissingTensor) {
  for (const QuantFormat format : {QuantFormat::gptq, QuantFormat::awq, QuantFormat::compressed_tensors}) {
    CheckpointTrial trial(format);
    ASSERT_TRUE(trial.is_read());
    const StoredTensors own = trial.tensors;
    trial.tensors.merge(layer_tensors("other", trial.plain, format));
    for (const auto& [name, tensor] : own) {
      trial.tensors.erase(name);
      trial.save();
      EXPECT_TRUE(trial.is_refused(R"(layer "a.layer" in )" + trial.folder.path("model.safetensors") + ": its tensor " +
                                   name.substr(8) + " is missing"));
      trial.tensors[name] = tensor;
    }
  }
}

TEST(Checkpoint, RefusesTensorsThatDisagree) {
  const auto refuses_tensor = [](const std::string& suffix, const StoredTensor& tensor, const std::string& words) {
    CheckpointTrial trial(suffix.starts_with("weight") ? QuantFormat::compressed_tensors : QuantFormat::gptq);
    if (suffix == "scales") trial.configure(R"({"bits": 4, "group_size": 128, "format": "gptq"})");
    trial.tensors["a.layer." + suffix] = tensor;
    trial.save();
    return trial.is_refused(words);
  };
  const auto filled = [](const char* dtype, const std::vector<std::int64_t>& shape, int count, auto value) {
    return StoredTensor::of(dtype, shape, std::vector(count, value));
  };
  EXPECT_TRUE(refuses_tensor("g_idx", filled("I32", {192}, 192, 2), "model.safetensors: g_idx[0] is 2"));
  EXPECT_TRUE(refuses_tensor("g_idx", filled("I64", {192}, 192, 1L << 32), "g_idx holds 4294967296"));
  EXPECT_TRUE(refuses_tensor("scales", filled("F32", {2, 16}, 32, NAN), "the scale of output 0 in group 0 is nan"));
  EXPECT_TRUE(refuses_tensor("scales", filled("F64", {2, 16}, 32, 1.0), R"(is "F64", but must be F16)"));
  EXPECT_TRUE(refuses_tensor("qzeros", filled("I32", {2, 4}, 8, 0), "fits codes of 8 bits"));
  EXPECT_TRUE(refuses_tensor("qweight", filled("I32", {0, 2'000'000'000}, 0, 0), "an empty tensor"));
  EXPECT_TRUE(refuses_tensor("qweight", filled("I32", {1, 24, 16}, 384, 0), "a stack of weights"));
  EXPECT_TRUE(refuses_tensor("bias", filled("F32", {15}, 15, 0.0F), "bias is [15], but must be [16]"));
  EXPECT_TRUE(refuses_tensor("weight_shape", filled("I64", {2}, 2, 17L), "but weight_shape is [17, 17]"));
  EXPECT_TRUE(refuses_tensor("weight_shape", filled("I32", {2}, 2, 16), "must be [16, 2] for 16 inputs"));
  EXPECT_TRUE(refuses_tensor("weight_zero_point", filled("I8", {16, 2}, 32, std::int8_t{8}), "from -8 to 7"));
}

TEST(Checkpoint, ReadsOlderFormsOfCompressedTensors) {
  CheckpointTrial trial(QuantFormat::compressed_tensors, {.n = 11, .k = 131});
  std::vector<std::int8_t> zeros(trial.plain.zeros.size());
  std::ranges::transform(trial.plain.zeros, zeros.begin(),
                         [](float zero) { return static_cast<std::int8_t>(zero - 8); });
  trial.tensors["a.layer.weight_zero_point"] = StoredTensor::of("I8", {11, 2}, zeros);
  trial.tensors["a.layer.weight_g_idx"] = StoredTensor::of("I64", {131}, std::vector<std::int64_t>(131, -1));
  trial.save();
  EXPECT_TRUE(trial.is_read());
  EXPECT_FALSE(trial.open().layers()[0].act_order);
}

}  // namespace
}  // namespace tileweft::test
