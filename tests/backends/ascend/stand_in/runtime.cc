// libascendcl.so and libnnopbase.so: devices, memory, streams, descriptors and executors, and the tests' controls.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

#include "stand_in.h"

struct aclOpExecutor {
  std::string name;
  int device;
  std::vector<aclTensor> tensors;
  std::function<void()> work;
  uint64_t workspace_bytes;
  bool deterministic, repeatable = false;
};

namespace {

constexpr char kPoison = '\xff';  // NaN in every float type
constexpr int kMaxDevices = 16;

struct Block {
  int device;
  std::string bytes;
};

struct Stream {
  int device;
  std::vector<aclOpExecutor> queue;
};

struct State {
  std::mutex mutex;
  bool initialised = false;
  std::string chip = "Ascend910B3", last_call;
  int devices = std::getenv("STAND_IN_DEVICES") ? std::atoi(std::getenv("STAND_IN_DEVICES")) : 2;
  int users[kMaxDevices] = {};  // a device's context is the address of its entry
  bool deterministic[kMaxDevices] = {};
  std::map<char*, Block> blocks;
  std::set<const void*> tensors, lists, arrays, executors;
  std::set<Stream*> streams;
  std::map<std::string, int64_t> counts;
  std::map<std::string, int64_t> calls_before_failure;
};

State& state = *new State;
thread_local int* context = nullptr;
thread_local std::string recent_error;

int CurrentDevice() {
  if (!context || *context == 0) throw Refusal{kRuntimeError, "this thread has no context"};
  return context - state.users;
}

char* Find(const void* pointer, uint64_t bytes) {
  const auto found = state.blocks.find(static_cast<char*>(const_cast<void*>(pointer)));
  REQUIRE(found != state.blocks.end() && bytes <= found->second.bytes.size());
  REQUIRE(found->second.device == CurrentDevice());
  return found->second.bytes.data();
}

bool IsQueued(const void* address) {
  for (const Stream* stream : state.streams)
    for (const aclOpExecutor& task : stream->queue)
      for (const aclTensor& tensor : task.tensors)
        if (tensor.address == address) return true;
  return false;
}

Stream& FindStream(void* handle) {
  auto* stream = static_cast<Stream*>(handle);
  REQUIRE(state.streams.count(stream) && stream->device == CurrentDevice());
  return *stream;
}

template <typename Object>
void Destroy(std::set<const void*>& live, const Object* object) {
  REQUIRE(live.erase(object));
  delete object;
}

}  // namespace

int64_t aclTensor::size() const {
  int64_t product = 1;
  for (const int64_t side : shape) product *= side;
  return product;
}

int64_t aclTensor::element_bytes() const {
  const bool is_half = dtype == kFloat16 || dtype == kBf16, is_word = dtype == kFloat || dtype == kInt32;
  return dtype == kUint64 ? 8 : is_word ? 4 : is_half ? 2 : 1;
}

int Enter(const char* function, const std::function<void()>& body) {
  const std::lock_guard lock(state.mutex);
  ++state.counts[function];
  if (state.calls_before_failure.contains(function) && state.calls_before_failure[function]-- == 0) {
    ++state.counts["injected"];
    recent_error += "injected failure";
    return kRuntimeError;
  }
  try {
    body();
    return kOk;
  } catch (const Refusal& refusal) {
    state.counts["violations"] += refusal.status != kRepeatedInit;
    recent_error += refusal.message;
    return refusal.status;
  }
}

aclTensor Resolve(const aclTensor* tensor) {
  if (!tensor) return {{}, kFloat, nullptr};
  REQUIRE(state.tensors.count(tensor));
  Storage(*tensor);
  return *tensor;
}

aclTensor Resolve(const aclTensorList* list) {
  REQUIRE(state.lists.count(list) && list->tensors.size() == 1);
  return Resolve(list->tensors[0]);
}

Shape Resolve(const aclIntArray* array) {
  REQUIRE(!array || state.arrays.count(array));
  return array ? array->values : Shape{};
}

char* Storage(const aclTensor& tensor) {
  const int64_t width = tensor.element_bytes();
  return Find(tensor.address, (tensor.offset + tensor.size()) * width) + tensor.offset * width;
}

const std::string& Chip() { return state.chip; }

void Plan(const std::string& name, const std::string& description, std::vector<aclTensor> tensors,
          std::function<void()> work, uint64_t* workspace_bytes, aclOpExecutor** executor) {
  if (!workspace_bytes || !executor) throw Refusal{kNullPointer, "nowhere to put the executor"};
  *workspace_bytes = 512 + tensors[0].size() * tensors[0].element_bytes();
  const bool deterministic = state.deterministic[CurrentDevice()];
  *executor =
      new aclOpExecutor{name, CurrentDevice(), std::move(tensors), std::move(work), *workspace_bytes, deterministic};
  state.executors.insert(*executor);
  state.last_call = "{\"operator\": \"" + name + "\", \"deterministic\": " + (deterministic ? "true, " : "false, ") +
                    description + "}";
}

int Launch(const char* name, void* workspace, uint64_t workspace_bytes, aclOpExecutor* executor, void* stream) {
  const int status = Enter(name, [&] {
    REQUIRE(state.executors.count(executor) && executor->name == name && executor->device == CurrentDevice());
    REQUIRE(executor->deterministic == state.deterministic[executor->device]);
    REQUIRE(workspace_bytes >= executor->workspace_bytes && !IsQueued(workspace));
    std::memset(Find(workspace, workspace_bytes), kPoison, workspace_bytes);
    FindStream(stream).queue.push_back(*executor);
    FindStream(stream).queue.back().tensors.push_back({{}, kUint8, static_cast<char*>(workspace)});
    ++state.counts["launches_on_" + std::to_string(executor->device)];
  });
  const std::lock_guard lock(state.mutex);
  if (state.executors.count(executor) && !executor->repeatable) Destroy(state.executors, executor);
  return status;
}

extern "C" {

int aclInit(const char*) {
  return Enter(__func__, [] {
    if (state.initialised) throw Refusal{kRepeatedInit, ""};
    state.initialised = true;
  });
}

const char* aclGetRecentErrMsg() {
  thread_local std::string reported;
  reported = std::move(recent_error);
  recent_error.clear();
  return reported.empty() ? nullptr : reported.c_str();
}

const char* aclrtGetSocName() {
  return Enter(__func__, [] { REQUIRE(state.initialised); }) ? nullptr : state.chip.c_str();
}

int aclrtGetDeviceCount(uint32_t* count) {
  return Enter(__func__, [&] { *count = state.devices; });
}

int aclrtSetDevice(int32_t device) {
  return Enter(__func__, [&] {
    REQUIRE(state.initialised && 0 <= device && device < state.devices);
    ++*(context = &state.users[device]);
  });
}

int aclrtResetDevice(int32_t device) {
  return Enter(__func__, [&] {
    REQUIRE(0 <= device && device < state.devices && state.users[device] > 0);
    --state.users[device];
  });
}

int aclrtGetCurrentContext(void** current) {
  return Enter(__func__, [&] { *current = &state.users[CurrentDevice()]; });
}

int aclrtSetCurrentContext(void* handle) {
  return Enter(__func__, [&] {
    int* chosen = static_cast<int*>(handle);
    REQUIRE(state.users <= chosen && chosen < state.users + state.devices && *chosen > 0);
    context = chosen;
  });
}

int aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return Enter(__func__, [&] {
    REQUIRE(option == 0 && (value == 0 || value == 1));
    state.deterministic[CurrentDevice()] = value;
  });
}

int aclrtCreateStream(void** stream) {
  return Enter(__func__, [&] { *stream = *state.streams.insert(new Stream{CurrentDevice(), {}}).first; });
}

int aclrtSynchronizeStream(void* stream) {
  return Enter(__func__, [&] {
    std::vector<aclOpExecutor> tasks;
    tasks.swap(FindStream(stream).queue);
    for (const aclOpExecutor& task : tasks) task.work();
  });
}

int aclrtMalloc(void** address, size_t bytes, int policy) {
  return Enter(__func__, [&] {
    REQUIRE(bytes > 0 && 0 <= policy && policy <= 2);
    Block block{CurrentDevice(), std::string(bytes, kPoison)};
    *address = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    REQUIRE(*address != MAP_FAILED);
    state.blocks[static_cast<char*>(*address)] = std::move(block);
  });
}

int aclrtFree(void* address) {
  return Enter(__func__, [&] {
    Find(address, 0);
    REQUIRE(!IsQueued(address));
    munmap(address, state.blocks.extract(static_cast<char*>(address)).mapped().bytes.size());
  });
}

int aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, int kind) {
  return Enter(__func__, [&] {
    REQUIRE(bytes <= room && 1 <= kind && kind <= 3);
    std::memcpy(kind == 2 ? to : Find(to, room), kind == 1 ? from : Find(from, bytes), bytes);
    state.counts[kind == 1 ? "bytes_to_device" : kind == 2 ? "bytes_to_host" : "bytes_within"] += bytes;
  });
}

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, DataType dtype, const int64_t* strides, int64_t offset,
                           int format, const int64_t* storage_shape, uint64_t storage_rank, void* data) {
  aclTensor* tensor = nullptr;
  Enter(__func__, [&] {
    const aclTensor described{{shape, shape + rank}, dtype, static_cast<char*>(data), offset};
    const aclTensor stored{{storage_shape, storage_shape + storage_rank}, dtype, described.address};
    REQUIRE(format == 2 && offset >= 0 && offset + described.size() <= stored.size());
    for (int64_t axis = rank - 1, dense = 1; axis >= 0; dense *= shape[axis--]) REQUIRE(strides[axis] == dense);
    state.tensors.insert(tensor = new aclTensor(described));
  });
  return tensor;
}

aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count) {
  aclIntArray* array = nullptr;
  Enter(__func__, [&] { state.arrays.insert(array = new aclIntArray{{values, values + count}}); });
  return array;
}

int aclDestroyTensor(const aclTensor* tensor) {
  return Enter(__func__, [&] { Destroy(state.tensors, tensor); });
}

aclTensorList* aclCreateTensorList(const aclTensor* const* tensors, uint64_t count) {
  aclTensorList* list = nullptr;
  Enter(__func__, [&] { state.lists.insert(list = new aclTensorList{{tensors, tensors + count}}); });
  return list;
}

int aclDestroyTensorList(const aclTensorList* list) {
  return Enter(__func__, [&] {
    REQUIRE(state.lists.count(list));
    for (const aclTensor* tensor : list->tensors) Destroy(state.tensors, tensor);
    Destroy(state.lists, list);
  });
}

int aclDestroyIntArray(const aclIntArray* array) {
  return Enter(__func__, [&] { Destroy(state.arrays, array); });
}

int aclSetAclOpExecutorRepeatable(aclOpExecutor* executor) {
  return Enter(__func__, [&] {
    REQUIRE(state.executors.count(executor));
    executor->repeatable = true;
  });
}

int aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return Enter(__func__, [&] {
    REQUIRE(state.executors.count(executor) && executor->repeatable);
    Destroy(state.executors, executor);
  });
}

// Makes `function` fail once, after that many further calls have succeeded.
void StandInFail(const char* function, int64_t calls_before_failure) {
  const std::lock_guard lock(state.mutex);
  state.calls_before_failure[function] = calls_before_failure;
}

void StandInFailNothing() {
  const std::lock_guard lock(state.mutex);
  state.calls_before_failure.clear();
}

void StandInSetChip(const char* chip) {
  const std::lock_guard lock(state.mutex);
  state.chip = chip;
}

// JSON: what is alive, what has been counted, and the last call that an operator accepted.
const char* StandInReport() {
  const std::lock_guard lock(state.mutex);
  std::map<std::string, int64_t> live{{"blocks", state.blocks.size()},
                                      {"tensors", state.tensors.size()},
                                      {"lists", state.lists.size()},
                                      {"arrays", state.arrays.size()},
                                      {"executors", state.executors.size()},
                                      {"streams", state.streams.size()},
                                      {"bytes", 0},
                                      {"tasks", 0}};
  for (const auto& [address, block] : state.blocks) live["bytes"] += block.bytes.size();
  for (const Stream* stream : state.streams) live["tasks"] += stream->queue.size();
  for (const int users : state.users) live["device_users"] += users;
  const auto object = [](const std::map<std::string, int64_t>& numbers) {
    std::string text;
    for (const auto& [name, number] : numbers)
      text += (text.empty() ? "\"" : ", \"") + name + "\": " + std::to_string(number);
    return "{" + text + "}";
  };
  thread_local std::string report;
  report = "{\"live\": " + object(live) + ", \"counts\": " + object(state.counts) +
           ", \"last_call\": " + (state.last_call.empty() ? "null" : state.last_call) + "}";
  return report.c_str();
}

}  // extern "C"
