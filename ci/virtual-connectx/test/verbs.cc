// Queue pairs made through plain verbs.
#include "support.h"

namespace {

// One queue pair of four slots, connected to itself.
struct Loop {
  Host host;
  ibv_cq* cq = ibv_create_cq(host.context, 16, nullptr, nullptr, 0);
  ibv_qp_init_attr wanted{nullptr, cq, cq, nullptr, {4, 4, 1, 1, 16}, IBV_QPT_RC};
  ibv_qp* qp = ibv_create_qp(host.pd, &wanted);

  int change(ibv_qp_state state, int mask, uint8_t rnr_retry = 7) {
    ibv_qp_attr to{state, {}, IBV_MTU_1024};
    to.port_num = to.ah_attr.port_num = 1, to.ah_attr.dlid = host.address(0).lid, to.dest_qp_num = qp->qp_num;
    to.qp_access_flags = kAllAccess, to.rnr_retry = rnr_retry, to.min_rnr_timer = 1;
    return ibv_modify_qp(qp, &to, IBV_QP_STATE | mask);
  }
  void connect(uint8_t rnr_retry = 7) {
    CHECK(change(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
    CHECK(change(IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                  IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
    CHECK(change(IBV_QPS_RTS,
                 IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
                 rnr_retry) == 0);
  }
  // From the start of the region, and for a write to byte 64.
  int send(ibv_wr_opcode opcode, uint32_t size, unsigned flags = IBV_SEND_SIGNALED) {
    ibv_sge span{flags & IBV_SEND_INLINE ? uintptr_t(host.data) : 0, size, host.mr->lkey};
    ibv_send_wr request{1, nullptr, &span, 1, opcode, flags, {0xabcd}, {{64, host.mr->rkey}}}, *bad;
    return ibv_post_send(qp, &request, &bad);
  }
  void receive(uint32_t size) {
    ibv_sge span{128, size, host.mr->lkey};
    ibv_recv_wr request{2, nullptr, &span, 1}, *bad;
    CHECK(ibv_post_recv(qp, &request, &bad) == 0);
  }
  ibv_wc next() {
    ibv_wc entry;
    await([&] { return ibv_poll_cq(cq, 1, &entry) == 1; });
    return entry;
  }
};

void messages() {
  Loop loop;
  loop.connect(), loop.host.word(0) = 42;
  CHECK(loop.send(IBV_WR_SEND, 8, IBV_SEND_INLINE) == 0);
  loop.host.word(0) = 43;
  CHECK(loop.send(IBV_WR_RDMA_WRITE_WITH_IMM, 8) == 0);
  loop.receive(16), loop.receive(0);
  const ibv_wc sent = loop.next(), written = loop.next(), done = loop.next();
  CHECK(sent.opcode == IBV_WC_RECV && sent.byte_len == 8 && !sent.wc_flags && loop.host.word(128) == 42);
  CHECK(written.opcode == IBV_WC_RECV_RDMA_WITH_IMM && written.imm_data == 0xabcd && loop.host.word(64) == 43);
  CHECK(done.opcode == IBV_WC_RDMA_WRITE && done.status == IBV_WC_SUCCESS && counted("requests") == 2 &&
        counted("request_bytes") == 16);
}

void sent_bytes() {
  Loop loop;
  loop.connect();
  CHECK(loop.send(IBV_WR_RDMA_WRITE, 24) == 0 && loop.next().status == IBV_WC_SUCCESS && counted("sent_bytes_0") == 24);
  CHECK(loop.send(IBV_WR_RDMA_READ, 16) == 0 && loop.next().status == IBV_WC_SUCCESS && counted("sent_bytes_0") == 40);
  CHECK(counted("sent_bytes_1") == 0 && counted("sent_bytes_7") == 0 && counted("sent_bytes_8") == -1);
}

void states() {
  Loop loop;
  CHECK(loop.send(IBV_WR_SEND, 8) == EINVAL && loop.change(IBV_QPS_RTS, 0) == EINVAL &&
        loop.change(IBV_QPS_INIT, IBV_QP_PORT) == EINVAL);
  CHECK(loop.change(IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS | IBV_QP_SQ_PSN) == EINVAL);
}

void slots() {
  Loop loop;
  loop.connect();
  for (int i = 0; i < 4; i++) CHECK(loop.send(IBV_WR_RDMA_WRITE, 8, i == 3 ? IBV_SEND_SIGNALED : 0) == 0);
  await([] { return counted("requests") == 4; });
  CHECK(loop.send(IBV_WR_RDMA_WRITE, 8) == ENOMEM && loop.next().status == IBV_WC_SUCCESS &&
        loop.send(IBV_WR_RDMA_WRITE, 8) == 0);
}

void no_receive() {
  Loop loop;
  loop.connect(1);
  CHECK(loop.send(IBV_WR_SEND, 8) == 0 && loop.next().status == IBV_WC_RNR_RETRY_EXC_ERR);
}

void short_receive() {
  Loop loop;
  loop.connect(), loop.receive(4);
  CHECK(loop.send(IBV_WR_SEND, 8) == 0 && loop.next().status == IBV_WC_LOC_LEN_ERR);
}

void access_event() {
  Loop loop;
  ibv_async_event event;
  loop.connect();
  CHECK(loop.send(IBV_WR_RDMA_WRITE, kData) == 0 && ibv_get_async_event(loop.host.context, &event) == 0);
  CHECK(event.event_type == IBV_EVENT_QP_ACCESS_ERR && event.element.qp == loop.qp);
}

}  // namespace

void add_verbs_tests() {
  tests.insert(tests.end(), {{"verbs messages", "", messages},
                             {"the bytes that a port sends", "DEVICES=2", sent_bytes},
                             {"verbs states", "", states},
                             {"verbs slots", "", slots},
                             {"verbs without a receive", "", no_receive},
                             {"verbs with a short receive", "", short_receive},
                             {"a verbs access event", "", access_event}});
}
