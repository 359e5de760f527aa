// DEVX: the entry points that carry firmware commands, and the pages and memory that those name.
#include <algorithm>
#include <cstring>

#include "command.h"

namespace connectx {
namespace {

enum Door { kGeneral, kCreate, kModify, kQuery };

struct Command {
  uint32_t opcode;
  const char* name;
  const char* layout;  // less its _in or _out
  Door door;
  void (*run)(Request&);
};

#define COMMAND(name, layout, door, run) {CMD_OP_##name, #name, layout, door, run}
const Command kCommands[] = {
    COMMAND(QUERY_HCA_CAP, "query_hca_cap", kGeneral, query_capabilities),
    COMMAND(QUERY_ROCE_ADDRESS, "query_roce_address", kGeneral, query_roce_address),
    COMMAND(QUERY_LAG, "query_lag", kGeneral, query_lag),
    COMMAND(ALLOC_Q_COUNTER, "alloc_q_counter", kCreate, allocate_counters),
    COMMAND(QUERY_Q_COUNTER, "query_q_counter", kQuery, [](Request&) {}),
    COMMAND(CREATE_CQ, "create_cq", kCreate, create_cq),
    COMMAND(QUERY_CQ, "query_cq", kQuery, query_cq),
    COMMAND(CREATE_QP, "create_qp", kCreate, create_qp),
    COMMAND(RST2INIT_QP, "rst2init_qp", kModify, change_qp),
    COMMAND(INIT2INIT_QP, "init2init_qp", kModify, change_qp),
    COMMAND(INIT2RTR_QP, "init2rtr_qp", kModify, change_qp),
    COMMAND(RTR2RTS_QP, "rtr2rts_qp", kModify, change_qp),
    COMMAND(RTS2RTS_QP, "rts2rts_qp", kModify, change_qp),
    COMMAND(2ERR_QP, "qp_2err", kModify, change_qp),
    COMMAND(2RST_QP, "qp_2rst", kModify, change_qp),
    COMMAND(QUERY_QP, "query_qp", kQuery, query_qp),
};

struct Mailboxes {
  const void* in;
  size_t in_length;
  void* out;
  size_t out_length;
};

// The kernel lets each command through one entry point only, and firmware checks the rest.
int execute(const char* function, Door door, ibv_context* context, mlx5dv_devx_obj** object, const Mailboxes& mail) {
  const Fields head("nop_in", mail.in), status("nop_out", mail.out);
  const bool has_heads = mail.in_length >= head.size() && mail.out_length >= status.size();
  const uint32_t opcode = has_heads ? head["opcode"] : 0;
  const Command* command =
      std::find_if(std::begin(kCommands), std::end(kCommands), [&](auto& known) { return known.opcode == opcode; });
  if (command == std::end(kCommands) || command->door != door)
    return call({function, text("opcode=%#x", opcode)}, [&] {
      REQUIRE(false, EINVAL, "it does not take the command %#x in mailboxes of these sizes", opcode);
    });

  const Fields in(command->layout + std::string("_in"), mail.in);
  const auto refused = [&](const Refusal& refusal) {
    if (refusal.status)
      memset(mail.out, 0, mail.out_length), status.set("status", refusal.status),
          status.set("syndrome", refusal.syndrome);
  };
  return call({function, in.describe(mail.in_length), command->name, refused}, [&] {
    require_capability("devx");
    const std::string out_layout = command->layout + std::string("_out");
    std::vector<char> out(std::max(mail.out_length, Fields(out_layout, nullptr).size()));
    DevxObject* target = context ? nullptr : live<DevxObject>(*object);
    Request request{context ? context_of(context) : target->owner, target, in, {out_layout, out.data()}};
    FIRMWARE(mail.in_length >= in.size(), BAD_INP_LEN, "the input has %zu of %zu bytes", mail.in_length, in.size());
    // The kernel's QUERY_QP ends with an optional extension.
    const size_t needed = opcode == CMD_OP_QUERY_QP
                              ? request.out.bytes("qp_pas_or_qpc_ext_and_pas") - request.out.bytes()
                              : request.out.size();
    FIRMWARE(mail.out_length >= needed, BAD_OUTP_LEN, "the output has room for %zu of %zu bytes", mail.out_length,
             needed);
    command->run(request);
    memcpy(mail.out, out.data(), mail.out_length);
    if (door == kCreate) *object = request.object;
  });
}

// As the kernel does, this takes the largest allowed page into which the contiguous memory divides.
uint64_t best_page_size(uint64_t allowed, size_t length) {
  uint64_t best = kPage;
  for (uint64_t size = kPage; size <= settings().contiguous && length % size == 0; size *= 2)
    if (allowed & size) best = size;
  return best;
}

mlx5dv_devx_umem* register_umem(const char* function, ibv_context* context, const Memory& memory, uint32_t access,
                                uint64_t page_sizes) {
  return make({function, text("length=%zu access=%#x on_gpu=%d", memory.length, access, memory.on_gpu)},
              [&]() -> mlx5dv_devx_umem* {
                require_capability("devx");
                if (memory.error) throw Refusal{memory.error};
                REQUIRE(page_sizes & ~uint64_t(kPage - 1), EINVAL, "the page sizes %#lx allow none of 4 KiB or more",
                        page_sizes);
                Umem* umem = new Umem(context_of(context));
                umem->memory = memory, umem->writable = access & IBV_ACCESS_LOCAL_WRITE;
                umem->page_size = best_page_size(page_sizes, memory.length);
                return umem;
              });
}

}  // namespace

extern "C" {

int mlx5dv_devx_general_cmd(ibv_context* context, const void* in, size_t in_length, void* out, size_t out_length) {
  return execute(__func__, kGeneral, context, nullptr, {in, in_length, out, out_length});
}

mlx5dv_devx_obj* mlx5dv_devx_obj_create(ibv_context* context, const void* in, size_t in_length, void* out,
                                        size_t out_length) {
  mlx5dv_devx_obj* made = nullptr;
  execute(__func__, kCreate, context, &made, {in, in_length, out, out_length});
  return made;
}

int mlx5dv_devx_obj_modify(mlx5dv_devx_obj* object, const void* in, size_t in_length, void* out, size_t out_length) {
  return execute(__func__, kModify, nullptr, &object, {in, in_length, out, out_length});
}

int mlx5dv_devx_obj_query(mlx5dv_devx_obj* object, const void* in, size_t in_length, void* out, size_t out_length) {
  return execute(__func__, kQuery, nullptr, &object, {in, in_length, out, out_length});
}

int mlx5dv_devx_obj_destroy(mlx5dv_devx_obj* object) {
  return call({__func__}, [&] { destroy(live<DevxObject>(object)); });
}

int mlx5dv_devx_query_eqn(ibv_context*, uint32_t vector, uint32_t* eqn) {
  return call({__func__}, [&] {
    require_capability("devx");
    REQUIRE(vector == 0, EINVAL, "there is no completion vector %u", vector);
    *eqn = kEqn;
  });
}

mlx5dv_devx_umem* mlx5dv_devx_umem_reg(ibv_context* context, void* address, size_t length, uint32_t access) {
  return register_umem(__func__, context, Memory::at(address, length), access, ~0ull);
}

mlx5dv_devx_umem* mlx5dv_devx_umem_reg_ex(ibv_context* context, mlx5dv_devx_umem_in* in) {
  if (!has("page-sizes")) return errno = EPROTONOSUPPORT, nullptr;
  const Memory memory = in->comp_mask == 0 ? Memory::at(in->addr, in->size)
                        : in->comp_mask == MLX5DV_UMEM_MASK_DMABUF
                            ? Memory::of_dma_buf(in->dmabuf_fd, uintptr_t(in->addr), in->size, 0)
                            : Memory{nullptr, 0, EOPNOTSUPP};
  // Both ways to register by address are one step.
  const char* step = in->comp_mask ? __func__ : "mlx5dv_devx_umem_reg";
  return register_umem(step, context, memory, in->access, in->pgsz_bitmap);
}

int mlx5dv_devx_umem_dereg(mlx5dv_devx_umem* umem) {
  return call({__func__}, [&] { destroy(live<Umem>(umem)); });
}

// As in rdma-core, the plain non-cached UAR is one page that belongs to the context.
mlx5dv_devx_uar* mlx5dv_devx_alloc_uar(ibv_context* visible, uint32_t flags) {
  constexpr uint32_t kDedicated = 1u << 31;
  return make({__func__, text("flags=%#x", flags)}, [&]() -> mlx5dv_devx_uar* {
    Context* context = context_of(visible);
    require_capability("devx");
    REQUIRE(!(flags & ~(MLX5DV_UAR_ALLOC_TYPE_NC | kDedicated)), EOPNOTSUPP, "the flags %#x are unknown", flags);
    if (flags & kDedicated) require_capability("dedicated-uar");
    if (flags == MLX5DV_UAR_ALLOC_TYPE_BF) require_capability("blueflame");
    if (!(flags & MLX5DV_UAR_ALLOC_TYPE_NC)) return new Uar(context);
    return context->shared_uar ? context->shared_uar : context->shared_uar = new Uar(context);
  });
}

void mlx5dv_devx_free_uar(mlx5dv_devx_uar* handle) {
  call({__func__}, [&] {
    Uar* uar = live<Uar>(handle);
    if (uar != uar->owner->shared_uar) destroy(uar);
  });
}

int mlx5dv_init_obj(mlx5dv_obj* object, uint64_t kinds) {
  return call({__func__, text("kinds=%#lx", kinds)}, [&] {
    require_capability("mlx5");
    REQUIRE(!(kinds & ~(MLX5DV_OBJ_PD | MLX5DV_OBJ_AH)), EOPNOTSUPP,
            "only protection domains and address handles are modelled");
    if (kinds & MLX5DV_OBJ_PD) *object->pd.out = {live<Pd>(object->pd.in)->number, 0};
    if (kinds & MLX5DV_OBJ_AH) *object->ah.out = {&live<Ah>(object->ah.in)->vector, 0};
  });
}

}  // extern "C"
}  // namespace connectx
