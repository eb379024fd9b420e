// An accelerator for PyTorch, named "sim", whose memory is the host's and whose kernels are the CPU's.
//
// A collective call runs later, on a thread. A stream that was told to wait for one holds its next
// kernel back until that has ended, and any other stream reads whatever the memory holds. PyTorch
// sees no CPU tensor, so there is no copy-on-write, and backward passes run on the device's thread.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/set_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <condition_variable>
#include <map>
#include <set>

namespace {

using at::Tensor;
using c10::Device;
using c10::Storage;
using c10::Stream;
using Calls = std::set<int64_t>;

constexpr auto SIM = c10::DeviceType::PrivateUse1;
constexpr int DEVICES = 4;

// Never freed, since threads may still use it while the process exits.
struct Machine {
  std::mutex lock;
  std::condition_variable ended;
  // Each call that has yet to end, with those that come before it in its stream.
  std::map<int64_t, Calls> running;
  // For each stream, the calls that its next kernel waits for.
  std::map<c10::StreamId, Calls> streams;
  std::atomic<int64_t> numbers{0}, waits{0}, used{0}, bytes{0}, peak{0};
  // Whether it was given work since the host last waited.
  std::atomic<bool> is_busy{false};
  Tensor rng_state = at::detail::createCPUGenerator().get_state();
}& machine = *new Machine;

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[DEVICES] = {};

Device use(Device device) {
  auto index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < DEVICES, "there is no device ", device);
  machine.used |= 1 << index;
  return Device(SIM, index);
}

Calls awaited_by(c10::StreamId stream) {
  std::lock_guard guard(machine.lock);
  auto& calls = machine.streams[stream];
  std::erase_if(calls, [](int64_t call) { return !machine.running.count(call); });
  return calls;
}

bool have_ended(const Calls& calls) {
  return std::none_of(calls.begin(), calls.end(), [](auto it) { return machine.running.count(it); });
}

void await(const Calls& calls) {
  std::unique_lock guard(machine.lock);
  machine.ended.wait(guard, [&] { return have_ended(calls); });
}

void note_wait() { machine.waits += machine.is_busy.exchange(false); }

// Reading a result back gives the device no work, so that several reads in a row are one wait.
void launch(Device device, bool is_work) {
  await(awaited_by(current_streams[use(device).index()]));
  if (is_work) machine.is_busy = true;
}

// Each of the device's buffers is a storage of the CPU.
struct Buffer {
  Storage host;
  int64_t bytes;
};

c10::DataPtr lend(Storage host, Device device) {
  auto* buffer = new Buffer{host, static_cast<int64_t>(host.nbytes())};
  machine.peak = std::max(machine.peak.load(), machine.bytes += buffer->bytes);
  auto free = [](void* it) {
    machine.bytes -= static_cast<Buffer*>(it)->bytes;
    delete static_cast<Buffer*>(it);
  };
  return {host.mutable_data(), buffer, free, device};
}

struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    return lend(Storage({}, bytes, c10::GetCPUAllocator(), true), use(Device(SIM)));
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
}& allocator = *new Allocator;

const Storage& host_of(const Storage& storage) {
  return static_cast<Buffer*>(storage.data_ptr().get_context())->host;
}

Tensor view_in(const Storage& storage, c10::DispatchKey key, const Tensor& like) {
  auto view = at::detail::make_tensor<c10::TensorImpl>(Storage(storage), key, like.dtype());
  auto* impl = view.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->_set_conj(like.is_conj());
  impl->_set_neg(like.is_neg());
  return view;
}

Tensor on_host(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : view_in(host_of(tensor.storage()), c10::DispatchKey::CPU, tensor);
}

template <typename F>
c10::IValue each_tensor(const c10::IValue& value, F&& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t at = 0; at < list.size(); ++at) list.set(at, each_tensor(list.get(at), change));
  return list;
}

// Has the CPU's default generator stand in for the device's own, and back.
void swap_generators() {
  auto generator = at::detail::getDefaultCPUGenerator();
  auto state = generator.get_state();
  generator.set_state(machine.rng_state);
  std::memcpy(machine.rng_state.data_ptr(), state.data_ptr(), state.nbytes());
}

void run_on_host(const c10::OperatorHandle& op, c10::Stack* stack) {
  const auto& schema = op.schema();
  const auto& name = schema.name();
  std::vector<std::pair<Tensor, Tensor>> pairs;
  bool is_mixed = false;
  for (auto it = stack->end() - schema.arguments().size(); it != stack->end(); ++it) {
    *it = each_tensor(*it, [&](const Tensor& tensor) {
      is_mixed |= tensor.is_cpu() && tensor.dim() > 0;
      return tensor.is_cpu() ? tensor : pairs.emplace_back(tensor, on_host(tensor)).second;
    });
  }
  auto device = pairs.empty() ? use(Device(SIM)) : pairs[0].first.device();
  for (auto& pair : pairs) is_mixed |= pair.first.device() != device;
  TORCH_CHECK(!is_mixed || name.find("index") != name.npos, name, " got tensors of two devices");
  const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
  if ((!alias || alias->isWrite()) && name != "aten::resize_") {
    launch(device, name != "aten::_local_scalar_dense");
  }

  bool draws = op.hasTag(at::Tag::nondeterministic_seeded);
  if (draws) swap_generators();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  if (draws) swap_generators();

  // Those whose result the host must see, if only for its size.
  for (auto it : {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}) {
    if (name.substr(6) == it) note_wait();
  }
  auto storage_for = [&](const Tensor& host) {
    for (auto& pair : pairs) {
      if (host_of(pair.first.storage()).is_alias_of(host.storage())) return pair.first.storage();
    }
    return Storage({}, host.storage().nbytes(), lend(host.storage(), device), &allocator, true);
  };
  // The kernel may have resized an argument, or have given it another's storage.
  for (auto& [tensor, host] : pairs) {
    if (!schema.is_mutable()) break;
    auto storage = storage_for(host);
    if (storage.nbytes() != host.storage().nbytes()) {
      storage.set_data_ptr_noswap(lend(host.storage(), device));
      storage.set_nbytes(host.storage().nbytes());
    }
    auto* impl = tensor.unsafeGetTensorImpl();
    if (!storage.is_alias_of(tensor.storage())) impl->set_storage_keep_dtype(storage);
    if (host.sizes() != tensor.sizes() || host.strides() != tensor.strides() ||
        host.storage_offset() != tensor.storage_offset()) {
      impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }
  for (auto it = stack->end() - schema.returns().size(); it != stack->end(); ++it) {
    *it = each_tensor(*it, [&](const Tensor& host) {
      for (auto& pair : pairs) {
        if (pair.second.is_same(host)) return pair.first;
      }
      return view_in(storage_for(host), c10::DispatchKey::PrivateUse1, host);
    });
  }
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  launch((from.is_cpu() ? to : from).device(), !to.is_cpu());
  on_host(to).copy_(on_host(from));
  if (from.is_cpu() != to.is_cpu() && !non_blocking) note_wait();
  return to;
}

using Type = std::optional<at::ScalarType>;
const c10::DispatchKeySet KEYS(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef size, Type type, std::optional<at::Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(Device(SIM)));
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, Type type,
                     std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::DeviceGuard guard(device.value_or(Device(SIM)));
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, c10::dtype_or_default(type));
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, at::IntArrayRef size,
                    at::IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_sizes_contiguous(size);
  impl->set_sizes_and_strides(size, stride.empty() ? tensor.strides().vec() : stride.vec(), offset);
  return tensor;
}

// An event is the calls that its stream was waiting for.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return SIM; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  Device getDevice() const override { return Device(SIM, current_device); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    auto index = device.has_index() ? device.index() : current_device;
    return Stream(Stream::UNSAFE, Device(SIM, index), current_streams[index]);
  }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getNewStream(Device device, int) const override {
    return Stream(Stream::UNSAFE, use(device), ++machine.numbers);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getNewStream(device, 0); }
  Stream exchangeStream(Stream stream) const override {
    auto before = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return before;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Calls*>(event);
  }
  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    destroyEvent(std::exchange(*event, new Calls(awaited_by(stream.id()))), 0);
  }
  void block(void* event, const Stream& stream) const override {
    std::lock_guard guard(machine.lock);
    if (event) machine.streams[stream.id()].merge(Calls(*static_cast<Calls*>(event)));
  }
  bool queryEvent(void* event) const override {
    std::lock_guard guard(machine.lock);
    return !event || have_ended(*static_cast<Calls*>(event));
  }
  bool queryStream(const Stream& stream) const override { return awaited_by(stream.id()).empty(); }
  void synchronizeEvent(void* event) const override {
    if (event) await(*static_cast<Calls*>(event));
    note_wait();
  }
  void synchronizeStream(const Stream& stream) const override {
    use(stream.device());
    await(awaited_by(stream.id()));
    note_wait();
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    use(Device(SIM, index));
    std::unique_lock guard(machine.lock);
    machine.ended.wait(guard, [] { return machine.running.empty(); });
    note_wait();
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return machine.used >> index & 1; }
  c10::DeviceIndex deviceCount() const override { return DEVICES; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  bool isPinnedPtr(const void*) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override {
    c10::DeviceGuard guard(storage.device());
    auto resized = allocator.allocate(bytes);
    if (auto kept = std::min(bytes, storage.nbytes())) std::memcpy(resized.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(bytes);
  }
};

}  // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(sim, m) {
  m.def("on_host(Tensor(a) tensor) -> Tensor", on_host);
  m.def("rng_state", [] { return machine.rng_state; });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  c10::SetAllocator(SIM, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("record_stream", [](Tensor&, Stream) {});
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findOp(name);
    bool is_wanted = op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
                     name.name == "aten::convolution" || name.name == "aten::convolution_backward";
    if (is_wanted && name.name.starts_with("aten::") &&
        !op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) {
      m.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<run_on_host>());
    }
  }
}

// For the collective library, and for the tests.
extern "C" {

int64_t begin_call() {
  auto before = awaited_by(current_streams[use(Device(SIM)).index()]);
  std::lock_guard guard(machine.lock);
  machine.is_busy = true;
  return machine.running.emplace(++machine.numbers, before).first->first;
}

bool may_run(int64_t call) {
  std::lock_guard guard(machine.lock);
  return have_ended(machine.running[call]);
}

void end_call(int64_t call) {
  std::lock_guard guard(machine.lock);
  machine.running.erase(call);
  machine.ended.notify_all();
}

void stream_waits_for(int64_t call) {
  std::lock_guard guard(machine.lock);
  machine.streams[current_streams[current_device]].insert(call);
}

void host_waits() { note_wait(); }
int64_t waits() { return machine.waits; }
int64_t used_devices() { return machine.used; }
int64_t take_peak_bytes() { return machine.peak.exchange(machine.bytes); }
}
