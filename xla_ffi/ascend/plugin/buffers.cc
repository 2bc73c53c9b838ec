// Arrays on the NPUs, and their transfers.
#include <span>

#include "objects.h"

namespace jaxflash::ascend::pjrt {
namespace {

size_t ByteWidth(Buffer_Type type) {
  using enum Buffer_Type;
  // clang-format off
  switch (type) {
    case PRED: case S8: case U8: case F8E5M2: case F8E4M3FN: return 1;
    case S16: case U16: case F16: case BF16: return 2;
    case S32: case U32: case F32: return 4;
    case S64: case U64: case F64: case C64: return 8;
    case C128: return 16;
  }
  // clang-format on
  throw std::invalid_argument("the platform jaxflash_ascend cannot hold arrays of this dtype");
}

void RequireRowMajor(const Buffer_MemoryLayout* layout) {
  if (!layout) return;
  const Buffer_MemoryLayout_Tiled& tiled = layout->tiled;
  bool row_major = layout->type == Buffer_MemoryLayout_Type::Tiled && tiled.num_tiles == 0;
  for (size_t index = 0; row_major && index < tiled.minor_to_major_size; ++index)
    row_major = tiled.minor_to_major[index] == static_cast<int64_t>(tiled.minor_to_major_size - 1 - index);
  if (!row_major) throw std::invalid_argument("the platform jaxflash_ascend keeps arrays in row-major layout only");
}

// Appends a strided array of runs, each `run` bytes long, to `dense`.
void Gather(const char* from, std::span<const int64_t> shape, const int64_t* strides, size_t run, std::string& dense) {
  if (shape.empty()) return void(dense.append(from, run));
  for (int64_t index = 0; index < shape[0]; ++index)
    Gather(from + index * strides[0], shape.subspan(1), strides + 1, run, dense);
}

std::shared_ptr<Allocation> Upload(Npu& npu, const Client_BufferFromHostBuffer& args) {
  // The innermost axes that are already dense make one run.
  size_t run = ByteWidth(args.type), outer = args.num_dims;
  for (; outer > 0; --outer) {
    const int64_t size = args.dims[outer - 1];
    if (args.num_byte_strides > 0 && size > 1 && args.byte_strides[outer - 1] != static_cast<int64_t>(run)) break;
    run *= size;
  }
  if (outer == 0) return Allocation::FromHost(npu, args.data, run);
  std::string dense;
  Gather(static_cast<const char*>(args.data), {args.dims, outer}, args.byte_strides, run, dense);
  return Allocation::FromHost(npu, dense.data(), dense.size());
}

void ServeTransfers(Api& api) {
  Serve<Client_BufferFromHostBuffer>(api, [](auto& args) {
    RequireRowMajor(args.device_layout);
    Device* device = args.memory ? args.memory->device : args.device;
    auto allocation = Upload(Npu::Get(device->ordinal), args);
    args.buffer = new Buffer(device, args.type, {args.dims, args.dims + args.num_dims}, std::move(allocation));
    args.done_with_host_buffer = new Event;
  });
  Serve<Buffer_ToHostBuffer>(api, [](auto& args) {
    RequireRowMajor(args.host_layout);
    const auto allocation = args.src->allocation();
    if (!args.dst && allocation->bytes() > 0) return void(args.dst_size = allocation->bytes());  // only a question
    if (args.dst_size < allocation->bytes()) throw std::invalid_argument("the host buffer is smaller than the array");
    allocation->ToHost(args.dst);
    args.event = new Event;
  });
  // Through the host, because not every pair of NPUs has peer access.
  Serve<Buffer_CopyToMemory>(api, [](auto& args) {
    const auto source = args.buffer->allocation();
    std::vector<char> staged(source->bytes());
    source->ToHost(staged.data());
    Device* device = args.dst_memory->device;
    auto copy = Allocation::FromHost(Npu::Get(device->ordinal), staged.data(), staged.size());
    args.dst_buffer = new Buffer(device, args.buffer->type, args.buffer->shape, std::move(copy));
  });
}

}  // namespace

void ServeBuffers(Api& api) {
  ServeTransfers(api);
  Serve<Buffer_Destroy>(api, [](auto& args) { delete args.buffer; });
  Serve<Buffer_Delete>(api, [](auto& args) { args.buffer->Delete(); });
  Serve<Buffer_IsDeleted>(api, [](auto& args) { args.is_deleted = args.buffer->deleted(); });
  Serve<Buffer_ElementType>(api, [](auto& args) { args.type = args.buffer->type; });
  Serve<Buffer_Dimensions>(api, [](auto& args) { Lend(args.buffer->shape, args.dims, args.num_dims); });
  Serve<Buffer_UnpaddedDimensions>(api,
                                   [](auto& args) { Lend(args.buffer->shape, args.unpadded_dims, args.num_dims); });
  Serve<Buffer_DynamicDimensionIndices>(api, [](auto& args) {
    args.dynamic_dim_indices = nullptr;
    args.num_dynamic_dims = 0;
  });
  Serve<Buffer_OnDeviceSizeInBytes>(
      api, [](auto& args) { args.on_device_size_in_bytes = args.buffer->allocation()->bytes(); });
  Serve<Buffer_Device>(api, [](auto& args) { args.device = args.buffer->device; });
  Serve<Buffer_Memory>(api, [](auto& args) { args.memory = args.buffer->device->memory; });
  Serve<Buffer_IsOnCpu>(api, [](auto& args) { args.is_on_cpu = false; });
  Serve<Buffer_ReadyEvent>(api, [](auto& args) { args.event = new Event; });
}

}  // namespace jaxflash::ascend::pjrt
