/* The stand-in's regions, queues and data path.
 *
 * It is as unkind as hardware may be. A full queue or a missing receive is an error. Writes to a
 * relaxed region stay on their way until a read or a strict access pushes them, and reads are put
 * off until a fence or a poll. */
#include "stand_in.h"

#include <arpa/inet.h>
#include <sys/mman.h>

enum { MAX_OBJECTS = 1 << 16 };

struct region {
    struct ibv_mr mr;
    uint64_t iova;
    unsigned access;
    bool mapped;
};

struct completions {
    struct ibv_cq cq;
    uint64_t head, tail;
    struct { struct ibv_wc wc; uint64_t frees_up_to; } ring[];
};

struct queue_pair {
    struct ibv_qp qp;
    struct ibv_qp_cap cap;
    uint32_t peer;
    uint64_t posted, freed, receive_head, receive_tail;
    struct { uint64_t id; struct ibv_sge into; } receives[];
};

struct copy {
    struct copy *next;
    void *to, *from;
    size_t len;
    char bytes[];
};

/* By key and by number, neither of which is reused. */
static struct region *regions[MAX_OBJECTS];
static struct queue_pair *queue_pairs[MAX_OBJECTS];
static uint32_t last_number;
static struct copy *held_writes, *held_reads;

static uint32_t next_number(void) {
    if (++last_number == MAX_OBJECTS) abort();
    return last_number;
}

static void hold(struct copy **list, void *to, void *from, size_t len, bool snapshot) {
    struct copy *copy = malloc(sizeof *copy + (snapshot ? len : 0));
    *copy = (struct copy){NULL, to, from, len};
    if (snapshot) copy->from = memcpy(copy->bytes, from, len);
    while (*list) list = &(*list)->next;
    *list = copy;
}

static void release(struct copy **list) {
    for (struct copy *copy; (copy = *list); free(copy)) {
        memmove(copy->to, copy->from, copy->len);
        *list = copy->next;
    }
}

static void finish_reads(void) {
    if (held_reads) release(&held_writes);
    release(&held_reads);
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *pd = calloc(1, sizeof *pd);
    pd->context = context;
    return pd;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    trace("%s dealloc_pd\n", model_of(pd->context)->name);
    free(pd);
    return 0;
}

static struct ibv_mr *add_region(struct ibv_pd *pd, void *bytes, size_t len, uint64_t iova,
                                 unsigned access, bool mapped) {
    const struct model *model = model_of(pd->context);
    if (model->quirk == NO_ATOMICS && access & IBV_ACCESS_REMOTE_ATOMIC) return errno = EINVAL, NULL;
    /* Unmapped addresses play GPU memory without nvidia-peermem. */
    if (msync((void *)((uintptr_t)bytes & -4096), 1, MS_ASYNC)) return errno = EFAULT, NULL;
    uint32_t key = next_number();
    regions[key] = malloc(sizeof(struct region));
    *regions[key] = (struct region){{pd->context, pd, bytes, len, 0, key, key}, iova, access, mapped};
    trace("%s reg_mr len=%zu relaxed=%d\n", model->name, len, !!(access & IBV_ACCESS_RELAXED_ORDERING));
    return &regions[key]->mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *bytes, size_t len, int access) {
    if (access & IBV_ACCESS_RELAXED_ORDERING) return errno = EINVAL, NULL;
    return add_region(pd, bytes, len, (uintptr_t)bytes, access, false);
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *bytes, size_t len, uint64_t iova, unsigned access) {
    return add_region(pd, bytes, len, iova, access, false);
}

/* Any file that can be mapped plays a dma-buf. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t len, uint64_t iova, int fd,
                                 int access) {
    if (fd < 0) return errno = EBADF, NULL;
    if ((offset | iova) % 4096) return errno = EINVAL, NULL;
    void *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, fd, offset);
    return bytes == MAP_FAILED ? NULL : add_region(pd, bytes, len, iova, access, true);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    trace("%s dereg_mr\n", model_of(mr->context)->name);
    release(&held_writes);
    release(&held_reads);
    if (regions[mr->lkey]->mapped) munmap(mr->addr, mr->length);
    regions[mr->lkey] = NULL;
    free(mr);
    return 0;
}

/* The bytes behind a key and an address, or NULL if this queue pair may not touch them. */
static char *resolve(struct queue_pair *pair, uint32_t key, uint64_t address, size_t len) {
    static char nothing;
    if (!len) return &nothing;
    struct region *region = key < MAX_OBJECTS ? regions[key] : NULL;
    if (!region || region->mr.pd != pair->qp.pd) return NULL;
    if (address < region->iova || address + len > region->iova + region->mr.length) return NULL;
    return (char *)region->mr.addr + (address - region->iova);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    struct completions *queue = calloc(1, sizeof *queue + size * sizeof *queue->ring);
    queue->cq = (struct ibv_cq){.context = context, .cqe = size};
    return &queue->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    trace("%s destroy_cq\n", model_of(cq->context)->name);
    free(cq);
    return 0;
}

static void complete(struct ibv_cq *cq, struct ibv_wc wc, uint64_t frees_up_to) {
    struct completions *queue = (void *)cq;
    if (queue->tail - queue->head == (uint64_t)cq->cqe) abort();
    queue->ring[queue->tail % cq->cqe].wc = wc;
    queue->ring[queue->tail++ % cq->cqe].frees_up_to = frees_up_to;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *out) {
    struct completions *queue = (void *)cq;
    int count = 0;
    finish_reads();
    for (; count < room && queue->head < queue->tail; count++, queue->head++) {
        out[count] = queue->ring[queue->head % cq->cqe].wc;
        uint64_t freed = queue->ring[queue->head % cq->cqe].frees_up_to;
        if (freed) queue_pairs[out[count].qp_num]->freed = freed;
    }
    return count;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    struct queue_pair *pair = calloc(1, sizeof *pair + wanted->cap.max_recv_wr * sizeof *pair->receives);
    pair->qp = (struct ibv_qp){.context = pd->context, .pd = pd, .send_cq = wanted->send_cq,
                               .recv_cq = wanted->recv_cq, .qp_num = next_number()};
    pair->cap = wanted->cap;
    queue_pairs[pair->qp.qp_num] = pair;
    return &pair->qp;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    trace("%s destroy_qp\n", model_of(qp->context)->name);
    queue_pairs[qp->qp_num] = NULL;
    free(qp);
    return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *next, int fields) {
    const struct model *model = model_of(qp->context);
    const struct ibv_ah_attr *path = &next->ah_attr;
    char gid[INET6_ADDRSTRLEN];
    if (next->qp_state != qp->state + 1) return EINVAL;
    if (next->qp_state == IBV_QPS_INIT) {
        if (next->pkey_index >= 4) return EINVAL;
        if (model->quirk == NO_ATOMICS && next->qp_access_flags & IBV_ACCESS_REMOTE_ATOMIC) return EINVAL;
        trace("%s INIT pkey=%d\n", model->name, next->pkey_index);
    } else if (next->qp_state == IBV_QPS_RTR) {
        if (!path->is_global && (model->quirk == NEEDS_GRH || !model->lid)) return EINVAL;
        ((struct queue_pair *)qp)->peer = next->dest_qp_num;
        trace("%s RTR dlid=%d sl=%d global=%d sgid_index=%d dgid=%s tc=%d\n", model->name, path->dlid,
              path->sl, path->is_global, path->grh.sgid_index,
              inet_ntop(AF_INET6, path->grh.dgid.raw, gid, sizeof gid), path->grh.traffic_class);
    } else {
        if (model->quirk == REFUSES_RTS) return EINVAL;
        trace("%s RTS timeout=%d retries=%d\n", model->name, next->timeout, next->retry_cnt);
    }
    qp->state = next->qp_state;
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    struct queue_pair *pair = (void *)qp;
    for (; (*refused = request); request = request->next) {
        if (qp->state == IBV_QPS_RESET) return EINVAL;
        if (pair->receive_tail - pair->receive_head == pair->cap.max_recv_wr) return ENOMEM;
        size_t slot = pair->receive_tail++ % pair->cap.max_recv_wr;
        pair->receives[slot].id = request->wr_id;
        pair->receives[slot].into = request->num_sge ? *request->sg_list : (struct ibv_sge){0};
    }
    return 0;
}

/* Completes the peer's next receive, copying `bytes` into it unless they are NULL. */
static enum ibv_wc_status deliver(struct queue_pair *peer, struct ibv_send_wr *request, char *bytes, size_t len) {
    if (peer->receive_head == peer->receive_tail) return IBV_WC_RNR_RETRY_EXC_ERR;
    size_t slot = peer->receive_head++ % peer->cap.max_recv_wr;
    struct ibv_sge into = peer->receives[slot].into;
    if (bytes) {
        char *target = resolve(peer, into.lkey, into.addr, len);
        if (!target || len > into.length) return IBV_WC_REM_INV_REQ_ERR;
        memcpy(target, bytes, len);
    }
    release(&held_writes);
    struct ibv_wc wc = {.wr_id = peer->receives[slot].id, .byte_len = len, .qp_num = peer->qp.qp_num,
                        .imm_data = request->imm_data, .wc_flags = bytes ? 0 : IBV_WC_WITH_IMM};
    complete(peer->qp.recv_cq, wc, 0);
    return IBV_WC_SUCCESS;
}

static enum ibv_wc_status execute(struct queue_pair *pair, struct ibv_send_wr *request) {
    struct queue_pair *peer = pair->peer < MAX_OBJECTS ? queue_pairs[pair->peer] : NULL;
    if (!peer || peer->qp.state < IBV_QPS_RTR) return IBV_WC_RETRY_EXC_ERR;
    struct ibv_sge span = request->num_sge ? *request->sg_list : (struct ibv_sge){0};
    bool is_inline = request->send_flags & IBV_SEND_INLINE;
    size_t len = span.length;
    if (len > (is_inline ? pair->cap.max_inline_data : max_message(model_of(pair->qp.context))))
        return IBV_WC_LOC_LEN_ERR;
    char *local = is_inline && len ? (char *)span.addr : resolve(pair, span.lkey, span.addr, len);
    if (!local) return IBV_WC_LOC_PROT_ERR;
    if (request->send_flags & IBV_SEND_FENCE) finish_reads();
    if (request->opcode == IBV_WR_SEND) return deliver(peer, request, local, len);

    bool is_add = request->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
    uint32_t key = is_add ? request->wr.atomic.rkey : request->wr.rdma.rkey;
    char *remote = resolve(peer, key, request->wr.rdma.remote_addr, len);
    if (!remote || (is_add && !(regions[key]->access & IBV_ACCESS_REMOTE_ATOMIC))) return IBV_WC_REM_ACCESS_ERR;
    if (request->opcode == IBV_WR_RDMA_READ) return hold(&held_reads, local, remote, len, false), IBV_WC_SUCCESS;

    bool relaxed = !len || regions[key]->access & IBV_ACCESS_RELAXED_ORDERING;
    if (is_add) {
        uint64_t *word = (uint64_t *)remote, value = request->wr.atomic.compare_add;
        if (!relaxed) release(&held_writes);
        memcpy(local, word, 8);
        bool swapped = model_of(peer->qp.context)->quirk == BIG_ENDIAN_ATOMICS;
        *word = swapped ? htobe64(be64toh(*word) + value) : *word + value;
        return IBV_WC_SUCCESS;
    }
    hold(&held_writes, remote, local, len, relaxed);
    if (!relaxed) release(&held_writes);
    return request->opcode == IBV_WR_RDMA_WRITE ? IBV_WC_SUCCESS : deliver(peer, request, NULL, len);
}

static void fail(struct queue_pair *pair) {
    struct ibv_wc flushed = {.status = IBV_WC_WR_FLUSH_ERR, .qp_num = pair->qp.qp_num};
    pair->qp.state = IBV_QPS_ERR;
    for (; pair->receive_head < pair->receive_tail; pair->receive_head++) complete(pair->qp.recv_cq, flushed, 0);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    struct queue_pair *pair = (void *)qp;
    int count = 0, signalled = 0;
    for (; (*refused = request); request = request->next, count++) {
        if (qp->state < IBV_QPS_RTS) return EINVAL;
        if (pair->posted++ - pair->freed == pair->cap.max_send_wr) return ENOMEM;
        struct ibv_wc wc = {.wr_id = request->wr_id, .qp_num = qp->qp_num};
        wc.status = qp->state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : execute(pair, request);
        if (wc.status) fail(pair);
        if (wc.status || request->send_flags & IBV_SEND_SIGNALED) {
            complete(qp->send_cq, wc, pair->posted);
            signalled++;
        }
    }
    trace("%s post_send requests=%d signalled=%d qp=%d\n", model_of(qp->context)->name, count, signalled,
          qp->qp_num);
    return 0;
}

const struct ibv_context_ops data_path = {.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv};
