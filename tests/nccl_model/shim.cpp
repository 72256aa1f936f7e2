// What torch wants in C++ of a device and of a c10d backend. The decisions are in device.py and groups.py.
//
// The host only ever blocks here, without the GIL, so a stuck rank's Python stack is what it would be on a GPU.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/StreamGuard.h>
#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <thread>

namespace py = pybind11;
using namespace c10d;
using at::Tensor;
using Clock = std::chrono::steady_clock;
using Handle = c10::intrusive_ptr<Work>;
using Tensors = std::vector<Tensor>;
using Mark = int64_t;  // a point on a stream: the stream's id, then 32 bits of how many steps come before it

constexpr auto kType = c10::DeviceType::PrivateUse1;
const c10::Device kDevice(kType, 0);

// The device's memory is shared with the fabric. It begins with a row of counters for each stream.
struct Counters {
  volatile int64_t queued, finished, is_capturing;
};
char* memory;
size_t capacity;
std::atomic<size_t> used;
PyObject* device;
thread_local c10::StreamId current = 0;

Counters& counters(int64_t stream) { return reinterpret_cast<Counters*>(memory)[stream]; }
Mark endOf(int64_t stream) { return stream << 32 | counters(stream).queued; }
bool hasPassed(Mark mark) { return counters(mark >> 32).finished >= (mark & 0xFFFFFFFF); }
c10::Stream streamOf(int64_t id) { return c10::Stream(c10::Stream::UNSAFE, kDevice, id); }

bool blockHost(Mark mark, Clock::time_point deadline = Clock::time_point::max()) {
  TORCH_CHECK(!counters(current).is_capturing, "operation not permitted when stream is capturing");
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  for (int pause = 50; !hasPassed(mark) && Clock::now() < deadline; pause = std::min(2 * pause, 4000))
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
  return hasPassed(mark);
}

template <class Result, class... Arguments>
Result ask(PyObject* object, const char* method, Arguments... arguments) {
  py::gil_scoped_acquire gil;
  return py::handle(object).attr(method)(arguments...).template cast<Result>();
}

// Run a generator that yields each mark that the host must wait for, and return its result. Needs the GIL.
py::object drive(py::object steps) {
  PyObject* next = nullptr;
  PySendResult state;
  while ((state = PyIter_Send(steps.ptr(), Py_None, &next)) == PYGEN_NEXT)
    blockHost(py::reinterpret_steal<py::object>(next).cast<Mark>());
  if (state == PYGEN_ERROR) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(next);
}

// The device.

// Memory is never used twice, so a queued step cannot outlive its tensors.
struct Allocator : c10::Allocator {
  c10::Device owner;
  explicit Allocator(c10::Device owner) : owner(owner) {}
  c10::DataPtr allocate(size_t size) override {
    size_t start = used.fetch_add((size + 63) / 64 * 64);
    TORCH_CHECK(start + size <= capacity, "the model's device is out of memory");
    return {memory + start, memory + start, [](void*) {}, owner};
  }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} onDevice(kDevice), pinned(c10::kCPU);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return data >= memory && data < memory + capacity; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    auto data = onDevice.allocate(size);
    if (size_t kept = std::min(size, storage.nbytes())) {
      blockHost(endOf(current));
      std::memcpy(data.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};

struct Guard : c10::impl::NoOpDeviceGuardImpl<kType> {
  static Mark markOf(void* event) { return event ? reinterpret_cast<Mark>(event) - 1 : 0; }
  c10::Device getDevice() const override { return kDevice; }
  c10::Device exchangeDevice(c10::Device) const override { return kDevice; }
  c10::Stream getStream(c10::Device) const noexcept override { return streamOf(current); }
  c10::Stream getDefaultStream(c10::Device) const override { return streamOf(0); }
  c10::Stream getNewStream(c10::Device, int) const override { return streamOf(ask<int64_t>(device, "new_stream")); }
  c10::Stream getStreamFromGlobalPool(c10::Device, bool) const override { return getNewStream(kDevice, 0); }
  c10::Stream exchangeStream(c10::Stream next) const noexcept override {
    return streamOf(std::exchange(current, next.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return hasPassed(endOf(stream.id())); }
  bool isStreamCapturing(const c10::Stream& stream) const override { return counters(stream.id()).is_capturing; }
  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(endOf(stream.id()) + 1);
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (!hasPassed(markOf(event))) ask<Mark>(device, "follow", stream.id(), markOf(event));
  }
  bool queryEvent(void* event) const override { return ask<bool>(device, "note_query") && hasPassed(markOf(event)); }
  void synchronizeEvent(void* event) const override { blockHost(markOf(event)); }
  void synchronizeStream(const c10::Stream& stream) const override { blockHost(endOf(stream.id())); }
  void synchronizeDevice(const c10::DeviceIndex) const override {
    for (Mark mark : ask<std::vector<Mark>>(device, "ends")) blockHost(mark);
  }
};

Tensor emptyStrided(c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                    std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &onDevice, keys, c10::dtype_or_default(dtype));
}

Tensor empty(c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
             std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);
  return at::detail::empty_generic(size, &onDevice, keys, c10::dtype_or_default(dtype), format);
}

Tensor copyFrom(const Tensor& from, const Tensor& to, bool non_blocking) {
  py::gil_scoped_acquire gil;
  drive(py::handle(device).attr("copy")(from, to, non_blocking));
  return to;
}

at::Scalar item(const Tensor& tensor) { return tensor.cpu().item(); }
void recordStream(Tensor&, c10::Stream) {}

// These touch no data. Every other op goes to the fallback in device.py.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", emptyStrided);
  m.impl("_copy_from", copyFrom);
  m.impl("_local_scalar_dense", item);
  m.impl("record_stream", recordStream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("resize_", at::native::resize_);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
}

// The backend.

struct ModelWork : Work {
  PyObject* group;
  Mark end;
  bool isBarrier, waitBlocks;
  std::chrono::milliseconds limit;
  Clock::time_point began = Clock::now();
  Tensors outputs;
  c10::intrusive_ptr<c10::ivalue::Future> future;

  ModelWork(PyObject* group, py::object launched, Tensors tensors)
      : group(group),
        end(launched.attr("end").cast<Mark>()),
        isBarrier(launched.attr("is_barrier").cast<bool>()),
        waitBlocks(launched.attr("wait_blocks").cast<bool>()),
        limit(launched.attr("timeout").cast<std::chrono::milliseconds>()),
        outputs(std::move(tensors)) {
    // As on NCCL, the future is complete at once, and orders streams.
    c10::StreamGuard guard(streamOf(end >> 32));
    future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{kDevice});
    future->markCompleted(at::IValue(outputs));
  }
  bool isCompleted() override { return ask<bool>(device, "note_query") && hasPassed(end); }
  Tensors result() override { return outputs; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future; }
  void synchronize() override {
    if (!hasPassed(end)) ask<Mark>(device, "follow", current, end);
  }
  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (waitBlocks || timeout != kNoTimeout) {
      if (!blockHost(end, began + (timeout == kNoTimeout ? limit : timeout))) {
        ask<bool>(group, "abort");
        C10_THROW_ERROR(DistBackendError, "Watchdog caught collective operation timeout");
      }
    } else if (isBarrier) {
      blockHost(endOf(current));
    }
    return true;
  }
};

struct ModelOptions : Backend::Options {
  ModelOptions() : Options("nccl") {}
};

struct ModelBackend : Backend {
  PyObject* group;
  ModelBackend(int rank, int size, py::object object) : Backend(rank, size), group(object.release().ptr()) {}

  // None becomes a null handle.
  template <class... Arguments>
  Handle call(const char* method, Tensors outputs, Arguments... arguments) {
    py::gil_scoped_acquire gil;
    py::object launched = drive(py::handle(group).attr(method)(arguments...));
    return launched.is_none() ? Handle() : Handle(c10::make_intrusive<ModelWork>(group, launched, outputs));
  }
  template <class Options>
  static int code(const Options& o) { return o.reduceOp.op_; }

  const std::string getBackendName() const override { return ask<std::string>(group, "backend_name"); }
  c10::intrusive_ptr<Options> getBackendOptions() override { return c10::make_intrusive<ModelOptions>(); }
  bool supportsCoalescing() const override { return true; }
  bool supportsSplitting() const override { return true; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return 0; }
  void setTimeout(std::chrono::milliseconds timeout) override { ask<bool>(group, "set_timeout", timeout); }
  void eagerConnectSingleDevice(at::Device) override { call("connect_eagerly", {}); }
  void startCoalescing() override { ask<bool>(group, "start_batch"); }
  Handle endCoalescing() override { return call("end_batch", {}); }
  void shutdown() override { call("shutdown", {}); }
  void abort() override { ask<bool>(group, "abort"); }
  c10::intrusive_ptr<Backend> split(const c10::intrusive_ptr<Store>&, const std::vector<int>& ranks,
                                    const c10::intrusive_ptr<Options>& o) override {
    py::gil_scoped_acquire gil;
    py::object made = drive(py::handle(group).attr("split")(ranks, o->group_name, o->timeout));
    return made.is_none() ? c10::intrusive_ptr<Backend>() : made.cast<c10::intrusive_ptr<Backend>>();
  }

  Handle send(Tensors& t, int peer, int) override { return call("transfer", t, true, t[0], peer); }
  Handle recv(Tensors& t, int peer, int) override { return call("transfer", t, false, t[0], peer); }
  Handle barrier(const BarrierOptions& o) override { return call("barrier", {}, o.asyncOp); }
  Handle broadcast(Tensors& t, const BroadcastOptions& o) override {
    return call("collective", t, "broadcast", o.asyncOp, t[0], o.rootRank);
  }
  Handle allreduce(Tensors& t, const AllreduceOptions& o) override {
    return call("collective", t, "all_reduce", o.asyncOp, t, code(o));
  }
  Handle allreduce_coalesced(Tensors& t, const AllreduceCoalescedOptions& o) override { return allreduce(t, o); }
  Handle reduce(Tensors& t, const ReduceOptions& o) override {
    return call("collective", t, "reduce", o.asyncOp, t[0], code(o), o.rootRank);
  }
  Handle allgather(std::vector<Tensors>& out, Tensors& in, const AllgatherOptions& o) override {
    return call("collective", out[0], "all_gather", o.asyncOp, out, in);
  }
  Handle allgather_into_tensor_coalesced(Tensors& out, Tensors& in, const AllgatherOptions& o) override {
    return call("collective", out, "all_gather", o.asyncOp, out, in);
  }
  Handle _allgather_base(Tensor& out, Tensor& in, const AllgatherOptions& o) override {
    return call("collective", {out}, "all_gather", o.asyncOp, Tensors{out}, Tensors{in});
  }
  Handle reduce_scatter(Tensors& out, std::vector<Tensors>& in, const ReduceScatterOptions& o) override {
    return call("collective", out, "reduce_scatter", o.asyncOp, out, in, code(o));
  }
  Handle reduce_scatter_tensor_coalesced(Tensors& out, Tensors& in, const ReduceScatterOptions& o) override {
    return call("collective", out, "reduce_scatter", o.asyncOp, out, in, code(o));
  }
  Handle _reduce_scatter_base(Tensor& out, Tensor& in, const ReduceScatterOptions& o) override {
    return call("collective", {out}, "reduce_scatter", o.asyncOp, Tensors{out}, Tensors{in}, code(o));
  }
  Handle gather(std::vector<Tensors>& out, Tensors& in, const GatherOptions& o) override {
    return call("collective", in, "gather", o.asyncOp, out, in[0], o.rootRank);
  }
  Handle scatter(Tensors& out, std::vector<Tensors>& in, const ScatterOptions& o) override {
    return call("collective", out, "scatter", o.asyncOp, out[0], in, o.rootRank);
  }
  Handle alltoall(Tensors& out, Tensors& in, const AllToAllOptions& o) override {
    return call("collective", out, "all_to_all", o.asyncOp, out, in);
  }
  Handle alltoall_base(Tensor& out, Tensor& in, std::vector<int64_t>& outSplits, std::vector<int64_t>& inSplits,
                       const AllToAllOptions& o) override {
    auto parts = [&](Tensor& t, auto& splits) { return splits.empty() ? t.tensor_split(size_) : t.split(splits); };
    return call("collective", {out}, "all_to_all", o.asyncOp, parts(out, outSplits), parts(in, inSplits));
  }
};

PYBIND11_MODULE(shim, m) {
  py::class_<ModelOptions, Backend::Options, c10::intrusive_ptr<ModelOptions>>(m, "Options", py::dynamic_attr())
      .def(py::init([] { return c10::make_intrusive<ModelOptions>(); }));
  py::class_<ModelBackend, Backend, c10::intrusive_ptr<ModelBackend>>(m, "Backend", py::dynamic_attr())
      .def(py::init([](int rank, int size, py::object group) {
        return c10::make_intrusive<ModelBackend>(rank, size, group);
      }))
      .def("perform_nocolor_split", [](ModelBackend& self, py::object) { self.call("stay_out_of_split", {}); });
  m.def("drive", drive);
  m.def("current_stream", [] { return current; });
  m.def("attach", [](py::object object, size_t address, size_t size, size_t reserved) {
    device = object.release().ptr();
    memory = reinterpret_cast<char*>(address);
    capacity = size;
    used = reserved;
    c10::SetAllocator(kType, &onDevice);
    c10::impl::registerDeviceGuard(kType, new Guard);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
  });
}
