/* What the C files share. They use Python's stable ABI, and nothing of torch's. twin.py describes the types. */
#ifndef TENSORLINK_NATIVE_H
#define TENSORLINK_NATIVE_H

#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <structmember.h>

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "headers are copied as they lie in memory"
#endif

/* Newer headers take None, True and False to be immortal, whatever Py_LIMITED_API says, and 3.11 would free them.
 * Nor may a format hold a `#`: the headers of 3.13 bind it to functions in which 3.11 and 3.12 refuse that. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE

enum { MESSAGE, REPLY, ACK, CONTROL };
enum { MAX_ACKS = 256, OVERHEAD_BYTES = 256, TABLE_SIZE = 256, LONGEST_NUMBERED = 4096, UNNUMBERED = 0xFFFF };
enum { MAX_WANTS = 3 };

typedef struct {
    const char *data;
    Py_ssize_t size;
} Span;

/* A place in a buffer, in which a position lies at `position & mask`. */
typedef struct {
    unsigned char *bytes;
    uint64_t mask, at;
} Cursor;

void get(Cursor *cursor, void *to, size_t size);
void put(Cursor *cursor, const void *from, size_t size);

/* One of ZeroMQ's messages, as libzmq's stable ABI has it. */
typedef struct {
    alignas(void *) unsigned char opaque[64];
} Part;

/* A wire is the part of a link that a channel can write and read by itself: a ring (ring.c) or a line (line.c). */

typedef struct Ledger Ledger;
typedef struct Message Message;
typedef struct Wire Wire;

/* What comes before each frame in a ring or a pipe. The note is the link's own, and a channel leaves such a packet. */
typedef struct {
    uint32_t frame_size, payload_size, note_size;
} Packet;

/* A packet that is being written. */
typedef struct {
    size_t frame_size, payload_size;
    Cursor cursor;
    long long number;                  /* the rest is a line's */
    PyObject *record, *plain, *locker; /* if it is sealed, it is written to `plain`, and the line holds the lock */
} Draft;

void drop_draft(Draft *draft);

typedef enum { NOTHING, FOR_THE_LINK, WHOLE } Sighting;

/* Only `spin` and `finish` let other threads at the client, and only `finish` runs Python code. */
typedef struct {
    size_t limit;                                /* of a payload */
    bool (*reserve)(Wire *, Draft *);            /* leaves the cursor where the frame goes */
    bool (*publish)(Wire *, Draft *);
    Sighting (*peek)(Wire *, Packet *, Cursor *); /* leaves the cursor at the frame */
    bool (*hand_over)(Wire *, Message *);        /* the payload of that packet, which lies at the message's place */
    bool (*spin)(Wire *, double until, bool sleeps, const Ledger *); /* true if something may have come */
    bool (*finish)(Wire *);                      /* ends each call; false if it has raised */
} Wiring;

struct Wire {
    PyObject_HEAD
    const Wiring *does;
    PyObject *owner; /* keeps what lies underneath alive; NULL once the wire is closed */
    PyObject *before_writing, *before_reading;
    long long taken;
};

#define WIRE_MEMBERS                                                                                                   \
    {"_owner", T_OBJECT, offsetof(Wire, owner), READONLY, NULL}, MEMBER(Wire, before_writing, T_OBJECT, READONLY),     \
        MEMBER(Wire, before_reading, T_OBJECT, READONLY), MEMBER(Wire, taken, T_LONGLONG, 0)

Wire *new_wire(PyTypeObject *type, const Wiring *does, PyObject *owner);
Wire *open_wire(PyObject *object);
bool are_empty(PyObject *queues);
PyObject *finished(PyObject *wire, PyObject *result);
int wire_traverse(PyObject *self, visitproc visit, void *arg);
int wire_clear(PyObject *self);
void wire_dealloc(PyObject *self);

typedef struct Ring Ring;
void ring_release(Ring *ring, uint64_t end);
void on_fork(void);
extern const long ring_mapping_bytes;

/* types.c */

struct Ledger {
    PyObject_HEAD
    PyObject *urgent, *starved, *repaid, *owing, *owed, *parse_layout, *check_payload, *on_owing;
    char locked, driven;
    double patience, limit, threshold;
    long long total, reads, waits, number;
};

typedef struct {
    PyObject_HEAD
    PyObject *route;
    long long messages, bytes, wire_bytes, used;
} Counts;

typedef struct {
    PyObject_HEAD
    Ledger *ledger;
    PyObject *link, *wire, *route, *device_route, *acks, *unread, *awaited, *inlets;
    PyObject *key_numbers, *layout_numbers, *keys, *layouts;
    char is_open, is_self, is_hurried;
    unsigned long long sent, received, held, last_data;
    size_t last_size; /* of the last payload that came */
} Channel;

struct Message {
    PyObject_HEAD
    Channel *peer;
    PyObject *layout;
    PyObject *payload; /* NULL while that still lies in its ring, or in ZeroMQ's part */
    Ring *ring;
    Part part;
    bool has_part;
    Cursor place;
    size_t size;
    long long number;
    unsigned long long id;
    int wants;
    char is_ack_due;
};

typedef struct {
    PyObject_HEAD
    Ledger *ledger;
    PyObject *key, *peer, *failure, *blocked;
    Counts *counts;
    long long admitted, unread, unread_bytes, used;
} Outlet;

typedef struct {
    PyObject_HEAD
    Ledger *ledger;
    PyObject *key, *peer, *messages, *receives;
    Counts *counts;
    char is_open;
    long long used;
} Inlet;

bool is_free(const Ledger *ledger);
void count(Counts *counts, long long moment, PyObject *route, long long messages, long long bytes, long long wire);
bool count_arrival(PyObject *counts, long long moment, const Message *message);
void charge(Outlet *outlet, long long messages, long long cost);
Message *new_message(Channel *peer, unsigned long long id, int wants, PyObject *layout, PyObject *payload);
bool move_out(Message *message);
bool copy_out(Message *message, void *to, size_t start, size_t count);

/* sending.c, receiving.c and feeding.c: the methods of Outlet, Inlet and Channel. */

typedef struct {
    uint8_t kind, wants;
    uint16_t ack_count, key_number, layout_number;
    uint32_t key_size, body_size;
    uint64_t sequence, received, id;
} Header;

#define FAST(name) PyObject *name(PyObject *self, PyObject *const *arguments, Py_ssize_t given)
FAST(Outlet_send);
FAST(Outlet_try_send);
FAST(Inlet_post);
FAST(Inlet_try_post);
FAST(Inlet_peek);
FAST(Inlet_take);
FAST(Inlet_try_take);
FAST(Channel_transmit);
FAST(Channel_reply);
FAST(Channel_try_reply);
FAST(Channel_wait);
FAST(Channel_control);
FAST(Channel_ack);
FAST(Channel_send_acks);
FAST(Channel_feed);

bool send_acks(Channel *channel);
Sighting read_directly(Channel *channel, Wire *wire);

/* values.c */

FAST(know_values);
FAST(recognise);
FAST(assemble);

/* socket.c */

enum { ZMQ_DONTWAIT = 1, ZMQ_SNDMORE = 2, ZMQ_EVENTS = 15, ZMQ_POLLIN = 1 };

extern struct Zmq {
    int (*msg_init)(Part *);
    int (*msg_init_size)(Part *, size_t);
    int (*msg_copy)(Part *to, Part *from); /* which shares the memory */
    int (*msg_close)(Part *);
    int (*msg_move)(Part *to, Part *from);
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
    void *zmq; /* NULL once it is closed */
    int fd;
    PyObject *on_input;
    Part identity, body; /* of the message that is held */
    bool has_identity, has_body;
    bool has_input, has_reported;
    atomic_uint reads; /* tells a spinning thread that another has taken the socket's signal */
} Socket;

PyObject *load_zmq(PyObject *module, PyObject *path);
void socket_send(Socket *socket, Span identity, Part *kept);
Sighting socket_peek(Socket *socket, Span identity);
void socket_pass(Socket *socket);
bool socket_spin(Wire *line, double until, bool sleeps, const Ledger *ledger);
bool socket_report(Socket *socket);

/* line.c */

#define CHUNK_BYTES ((size_t)1 << 20)

typedef struct {
    PyObject_HEAD
    Part part;
} Record;

/* module.c */

extern PyType_Spec ring_spec, line_spec, socket_spec, record_spec;
extern PyType_Spec ledger_spec, counts_spec, message_spec, outlet_spec, inlet_spec, channel_spec;
extern PyTypeObject *RingType, *LineType, *SocketType, *RecordType;
extern PyTypeObject *LedgerType, *CountsType, *MessageType, *OutletType, *InletType, *ChannelType;
extern PyObject *InlineType, *EmptyPayload, *ProtocolError, *DequeType;

/* The attributes and methods of Python's objects that are used here. */
#define NAMES(X)                                                                                                       \
    X(append) X(box) X(callbacks) X(counts) X(data) X(data_ptr) X(device) X(device_route) X(done) X(dtype)             \
    X(has_cuda) X(host_size) X(id) X(in_line) X(inline) X(is_contiguous) X(is_cpu) X(is_int) X(is_neg) X(is_plain)     \
    X(is_settled) X(kept) X(layout) X(message) X(nbytes) X(number) X(offset) X(open) X(owed) X(parts) X(peer)          \
    X(received) X(requires_grad) X(resizable) X(route) X(seal) X(secret) X(send) X(sent) X(shape) X(size) X(skeleton)  \
    X(taken) X(trainable) X(untyped_storage) X(wants)
#define DECLARE(name) extern PyObject *name_##name;
NAMES(DECLARE)

/* These return -1, false or NULL with an exception set. */
int truth_of(PyObject *object, PyObject *name);
bool number_of(PyObject *object, PyObject *name, long long *number);
bool set(PyObject *object, PyObject *name, PyObject *value);
bool as_span(PyObject *bytes, Span *span);
bool takes(Py_ssize_t given, Py_ssize_t expected);
void *as_type(PyObject *object, PyTypeObject *type);

/* A method's result, unless an exception is set. */
PyObject *as_bool(bool has_happened);
PyObject *as_none(bool has_worked);

double now(void);
int visit_members(PyObject *self, const PyMemberDef *members, visitproc visit, void *arg);
int clear_members(PyObject *self, const PyMemberDef *members);
void dealloc_cleared(PyObject *self, inquiry clear);

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define FAST_METHOD(type, name) {#name, METHOD(type##_##name), METH_FASTCALL, NULL}
#define MEMBER(type, name, kind, flags) {#name, kind, offsetof(type, name), flags, NULL}

#endif
