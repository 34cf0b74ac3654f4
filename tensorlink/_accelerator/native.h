/* What the accelerator's files share. It uses Python's stable ABI, and nothing of torch's. */

#ifndef TENSORLINK_NATIVE_H
#define TENSORLINK_NATIVE_H

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define MAX_RECEIPTS 256
#define MAX_LAYOUT_BYTES 1024
#define LONGEST_SPIN 1e-3 /* a permit that may wait longer does so asleep */

/* packets.c: the packet of a message that expects no gradient. */

typedef struct {
    const char *data;
    Py_ssize_t size;
} Span;

/* The bytes from `at` to `end` of a buffer, in which a position lies at `position & mask`. */
typedef struct {
    unsigned char *bytes;
    uint64_t mask, at, end;
} Window;

typedef struct {
    uint64_t id;
    Py_ssize_t receipt_count;
    uint64_t receipts[MAX_RECEIPTS];
    Span key, layout, payload;
    bool is_apart; /* the packet only gives the payload's size */
} Outgoing;

typedef struct {
    uint64_t id;
    Py_ssize_t receipt_count;
    uint64_t receipts[MAX_RECEIPTS];
    Py_ssize_t layout_size;
    char layout[MAX_LAYOUT_BYTES];
    uint64_t payload_size;
    Window payload; /* empty if it is apart */
} Incoming;

void window_get(Window window, void *to);
void window_put(Window window, const void *from);
uint64_t packet_size(const Outgoing *message);
void packet_write(Window window, const Outgoing *message);
bool packet_read(Window window, Span key, Incoming *message);

/* What a permit moves packets through: a ring (ring.c), or a ZeroMQ connection (line.c). */

typedef struct Channel Channel;

/* Only `spin` and `finish` let other threads in, and only `finish` runs Python code. */
typedef struct {
    bool (*send)(Channel *, Outgoing *);
    bool (*peek)(Channel *, Window *packet); /* false unless the next packet is whole */
    bool (*take)(Channel *, const Incoming *, void *to);
    void (*spin)(Channel *, double seconds);
    bool (*finish)(Channel *); /* the end of every call; false if it has raised */
} Operations;

struct Channel {
    PyObject_HEAD
    const Operations *does;
    PyObject *owner; /* keeps what lies underneath alive; NULL once the channel is closed */
    unsigned long long taken;
};

int channel_traverse(Channel *channel, visitproc visit, void *arg);
int channel_clear(Channel *channel);
PyObject *channel_close(Channel *channel, PyObject *nothing);

extern PyType_Spec ring_spec, line_spec;
extern const long ring_mapping_bytes;

/* tap.c: a ZeroMQ socket that pyzmq has opened. The declarations are those of libzmq's stable ABI. */

enum { ZMQ_DONTWAIT = 1, ZMQ_SNDMORE = 2, ZMQ_EVENTS = 15, ZMQ_POLLIN = 1 };

typedef struct {
    alignas(void *) unsigned char opaque[64];
} Part;

extern struct Zmq {
    int (*msg_init)(Part *);
    int (*msg_init_size)(Part *, size_t);
    int (*msg_init_data)(Part *, void *, size_t, void (*on_done)(void *data, void *hint), void *hint);
    int (*msg_close)(Part *);
    void *(*msg_data)(Part *);
    size_t (*msg_size)(const Part *);
    int (*msg_more)(const Part *);
    int (*msg_send)(Part *, void *socket, int flags);
    int (*msg_recv)(Part *, void *socket, int flags);
    int (*send)(void *socket, const void *, size_t, int flags);
    int (*getsockopt)(void *socket, int option, void *, size_t *);
} zmq;

typedef struct {
    PyObject_HEAD
    void *socket; /* NULL once the tap is closed */
    int fd;
    PyObject *on_input;
    Part identity, body; /* of the message that is held */
    bool has_identity, has_body;
    bool is_spoilt; /* its attachment has been dropped */
    bool has_input, has_reported;
    atomic_uint reads; /* tells a spinning thread that another has taken the socket's signal */
} Tap;

extern PyType_Spec tap_spec;

PyObject *load_zmq(PyObject *module, PyObject *path);
bool tap_send(Tap *tap, Span identity, const Span *header, Part *body);
bool tap_peek(Tap *tap, Span identity, Window *packet);
bool tap_take(Tap *tap, const Incoming *message, void *to);
void tap_spin(Tap *tap, double seconds);
bool tap_report(Tap *tap);

/* chunks.c: the large payloads of one ZeroMQ connection. */

#define CHUNK_BYTES ((size_t)1 << 20)
#define WORTH_LENDING ((size_t)256 << 10) /* a smaller copy costs less than the wait for ZeroMQ's thread */

typedef struct Returns Returns;

typedef struct {
    int fd;                /* ZeroMQ's TCP socket */
    uint64_t unsent_limit; /* the system's tcp_notsent_lowat */
    unsigned long long sent;
    unsigned long long last_chunk_end, last_loan_end; /* positions among all that has been sent */
    Returns *returns;
} Chunks;

bool chunks_open(Chunks *chunks, int fd, uint64_t unsent_limit);
void chunks_close(Chunks *chunks);
bool chunks_find_room(Chunks *chunks, size_t size, bool may_wait);
bool chunks_wrap(Chunks *chunks, Part *part, Span data, bool lends);
bool chunks_await_loans(Chunks *chunks, double seconds);

/* gate.c: the client's lock, which also tells a permit whether it still holds. */

typedef struct {
    PyObject_HEAD
    PyObject *acquire, *release; /* of the real lock */
    PyObject *urgent;            /* tasks that must come before any call */
    PyObject *journal;
    unsigned long long era; /* odd while the lock is held */
    unsigned long long takes, sleeps;
    double spent; /* the credit that this era's sends have used */
} Gate;

extern PyType_Spec gate_spec;

/* permit.c: sending and receiving on one key, without the lock. */

extern PyType_Spec permit_spec;

/* module.c */

extern PyTypeObject *RingType, *LineType, *TapType, *GateType;

double now(void);
bool as_span(PyObject *bytes, Span *span);
void dealloc_cleared(PyObject *self);

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

#endif
