/* Messages, replies and control frames on their way out.
 *
 * Each goes through `begin`, its bookkeeping and `finish`. A call that holds the lock ends by giving the frame to the
 * link. One that does not writes the frame and the value's buffers into the wire itself. From its check of the ledger
 * to its end it runs no Python code, so no thread and no signal handler can see a message that has half left.
 */
#include "native.h"

typedef struct {
    Header header;
    PyObject *key, *body;  /* either may be NULL */
    PyObject *name;        /* the key's bytes, if this frame defines its number */
    PyObject *payload;     /* for the link; NULL if the frame goes into the wire */
    PyObject *parts;       /* for the wire: the buffers of a flattened value, or NULL */
    PyObject *layout;      /* and its layout, which is also the body */
    long long host_size, wire_size, nbytes;
    bool has_device;
    Draft draft;
} Outgoing;

/* Passes `has_left` on. */
static bool release(Outgoing *out, bool has_left) {
    Py_XDECREF(out->name);
    Py_XDECREF(out->parts);
    Py_XDECREF(out->layout);
    drop_draft(&out->draft);
    return has_left;
}

static bool from_payload(Outgoing *out, PyObject *payload, PyObject *nbytes) {
    PyObject *device = PyObject_GetAttr(payload, name_device);
    long long device_size = 0;
    out->payload = payload;
    out->has_device = device != Py_None;
    out->nbytes = device ? PyLong_AsLongLong(nbytes) : 0;
    bool has_worked = device && !PyErr_Occurred() && number_of(payload, name_size, &out->host_size) &&
                      (!out->has_device || number_of(device, name_size, &device_size));
    out->wire_size = out->host_size + device_size;
    Py_XDECREF(device);
    return has_worked;
}

/* A part is `(owner, address, offset, size, ...)`. False if its bytes are not in order in host memory. */
static bool read_part(PyObject *part, Span *span, long long *offset) {
    if (!PyTuple_CheckExact(part) || PyTuple_Size(part) < 4) {
        return false;
    }
    PyObject *owner = PyTuple_GetItem(part, 0);
    *span = (Span){PyLong_AsVoidPtr(PyTuple_GetItem(part, 1)), PyLong_AsSsize_t(PyTuple_GetItem(part, 3))};
    *offset = PyLong_AsLongLong(PyTuple_GetItem(part, 2));
    return !PyErr_Occurred() && span->size >= 0 && (span->data || (PyBytes_CheckExact(owner) && as_span(owner, span)));
}

/* False if the value cannot go through the wire. */
static bool from_value(Outgoing *out, PyObject *value) {
    if (truth_of(value, name_device) || !number_of(value, name_host_size, &out->host_size) ||
        (size_t)out->host_size > CHUNK_BYTES || !number_of(value, name_nbytes, &out->nbytes) ||
        !(out->parts = PyObject_GetAttr(value, name_parts)) || !as_type(out->parts, &PyList_Type)) {
        return false;
    }
    long long end = 0, offset;
    Span span;
    for (Py_ssize_t i = 0; i < PyList_Size(out->parts); i++) {
        if (!read_part(PyList_GetItem(out->parts, i), &span, &offset) || offset < end || offset > out->host_size ||
            span.size > out->host_size) {
            return false;
        }
        end = offset + span.size;
    }
    out->wire_size = out->host_size;
    return end == out->host_size && (out->body = out->layout = PyObject_GetAttr(value, name_layout));
}

static uint16_t look_up(PyObject *numbers, PyObject *name) {
    PyObject *number = PyDict_GetItemWithError(numbers, name);
    return number ? (uint16_t)PyLong_AsLong(number) : UNNUMBERED;
}

static bool assign(PyObject *numbers, PyObject *name, uint16_t *number) {
    if (PyDict_Size(numbers) == TABLE_SIZE) {
        PyDict_Clear(numbers);
    }
    *number = (uint16_t)PyDict_Size(numbers);
    PyObject *value = PyLong_FromLong(*number);
    bool has_worked = value && PyDict_SetItem(numbers, name, value) == 0;
    Py_XDECREF(value);
    return has_worked;
}

static size_t frame_size(const Header *header) {
    return sizeof(Header) + 8u * header->ack_count + header->key_size + header->body_size;
}

static bool is_numbered(const Outgoing *out) {
    return out->header.kind != CONTROL && out->body && PyBytes_Size(out->body) <= LONGEST_NUMBERED;
}

/* Work out the frame, and change nothing. False also if it is for the wire, and that cannot take it now. */
static bool begin(Channel *channel, Outgoing *out) {
    Header *header = &out->header;
    if (out->body && !as_type(out->body, &PyBytes_Type)) {
        return false;
    }
    header->ack_count = (uint16_t)PyList_Size(channel->acks);
    header->key_number = out->key ? look_up(channel->key_numbers, out->key) : UNNUMBERED;
    header->layout_number = is_numbered(out) ? look_up(channel->layout_numbers, out->body) : UNNUMBERED;
    if (out->key && header->key_number == UNNUMBERED) {
        if (!(out->name = PyUnicode_AsEncodedString(out->key, "utf-8", "surrogatepass"))) {
            return false;
        }
        header->key_size = (uint32_t)PyBytes_Size(out->name);
    }
    if (out->body && header->layout_number == UNNUMBERED) {
        header->body_size = (uint32_t)PyBytes_Size(out->body);
    }
    if (out->payload) {
        return true;
    }
    Wire *wire = open_wire(channel->wire);
    out->draft.frame_size = frame_size(header);
    out->draft.payload_size = (size_t)out->host_size;
    return wire && out->draft.payload_size <= wire->does->limit && are_empty(wire->before_writing) &&
           wire->does->reserve(wire, &out->draft);
}

static void put_frame(Channel *channel, Outgoing *out) {
    put(&out->draft.cursor, &out->header, sizeof(Header));
    for (Py_ssize_t i = 0; i < out->header.ack_count; i++) {
        uint64_t id = PyLong_AsUnsignedLongLongMask(PyList_GetItem(channel->acks, i));
        put(&out->draft.cursor, &id, sizeof id);
    }
    if (out->header.ack_count) {
        PyList_SetSlice(channel->acks, 0, out->header.ack_count, NULL);
    }
    if (out->header.key_size) {
        put(&out->draft.cursor, PyBytes_AsString(out->name), out->header.key_size);
    }
    if (out->header.body_size) {
        put(&out->draft.cursor, PyBytes_AsString(out->body), out->header.body_size);
    }
}

/* The padding is written too, or it would show the receiver what an earlier message held. */
static void put_parts(Outgoing *out) {
    static const char zeros[64];
    uint64_t start = out->draft.cursor.at;
    long long offset;
    Span span;
    for (Py_ssize_t i = 0; out->parts && i < PyList_Size(out->parts); i++) {
        if (read_part(PyList_GetItem(out->parts, i), &span, &offset)) {
            while (out->draft.cursor.at < start + (uint64_t)offset) {
                put(&out->draft.cursor, zeros, Py_MIN(sizeof zeros, start + (uint64_t)offset - out->draft.cursor.at));
            }
            put(&out->draft.cursor, span.data, (size_t)span.size);
        }
    }
}

static bool finish(Channel *channel, Outgoing *out) {
    Header *header = &out->header;
    if ((out->name && !assign(channel->key_numbers, out->key, &header->key_number)) ||
        (header->body_size && is_numbered(out) &&
         !assign(channel->layout_numbers, out->body, &header->layout_number))) {
        return false;
    }
    header->sequence = ++channel->sent;
    header->received = channel->received;
    channel->last_data = header->kind <= REPLY ? channel->sent : channel->last_data;
    if (!out->payload) {
        put_frame(channel, out);
        put_parts(out);
        return ((Wire *)channel->wire)->does->publish((Wire *)channel->wire, &out->draft);
    }
    PyObject *frame = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)frame_size(header)), *result = NULL;
    if (frame) {
        out->draft.cursor = (Cursor){(unsigned char *)PyBytes_AsString(frame), UINT64_MAX, 0};
        put_frame(channel, out);
        result = PyObject_CallMethodObjArgs(channel->link, name_send, frame, out->payload, NULL);
    }
    Py_XDECREF(frame);
    Py_XDECREF(result);
    return result;
}

/* Note a message as unread, and its reply as awaited. */
static bool book(Channel *channel, Outlet *outlet, Outgoing *out, long long position, long long cost, PyObject *reply) {
    long long wants = 0;
    PyObject *id = PyLong_FromUnsignedLongLong(out->header.id);
    PyObject *price = PyLong_FromLongLong(cost), *sequence = PyLong_FromUnsignedLongLong(channel->sent + 1);
    PyObject *place = PyLong_FromLongLong(position);
    PyObject *entry = id && price && sequence && place ? PyTuple_Pack(4, outlet, price, sequence, place) : NULL;
    bool has_worked = entry &&
                      (reply == Py_None ||
                       (number_of(reply, name_wants, &wants) && set(reply, name_number, id) &&
                        set(reply, name_peer, (PyObject *)channel) &&
                        PyDict_SetItem(channel->awaited, id, reply) == 0)) &&
                      PyDict_SetItem(channel->unread, id, entry) == 0;
    out->header.wants = (uint8_t)wants;
    Py_XDECREF(entry);
    Py_XDECREF(place);
    Py_XDECREF(sequence);
    Py_XDECREF(price);
    Py_XDECREF(id);
    return has_worked;
}

static bool send_message(Outlet *outlet, Outgoing *out, PyObject *reply) {
    Ledger *ledger = outlet->ledger;
    Channel *channel = (Channel *)outlet->peer;
    out->key = outlet->key;
    if (!channel || outlet->peer == Py_None || !as_type(outlet->peer, ChannelType) ||
        (outlet->failure && outlet->failure != Py_None) || PyObject_Size(outlet->blocked) ||
        (double)outlet->unread_bytes > ledger->limit || (double)ledger->total > ledger->threshold ||
        !begin(channel, out)) {
        return false;
    }
    long long cost = out->wire_size + PyBytes_Size(out->body) + OVERHEAD_BYTES;
    outlet->used = ++ledger->number;
    out->header.id = (uint64_t)outlet->used;
    if (!book(channel, outlet, out, outlet->admitted + 1, cost, reply)) {
        return false;
    }
    outlet->admitted++;
    charge(outlet, 1, cost);
    count(outlet->counts, outlet->used, out->has_device ? channel->device_route : channel->route, 1, out->nbytes,
          out->wire_size);
    Py_INCREF((PyObject *)channel);
    bool has_worked = finish(channel, out);
    Py_DECREF((PyObject *)channel);
    return has_worked;
}

static bool send_reply(Channel *channel, Outgoing *out, PyObject *owed) {
    Ledger *ledger = channel->ledger;
    if (PyDict_Contains(ledger->owed, owed) <= 0) {
        return false;
    }
    if (!channel->is_open) {
        return out->payload && PyDict_DelItem(ledger->owed, owed) == 0;
    }
    PyObject *id = PyObject_GetAttr(owed, name_id), *counts = id ? PyObject_GetAttr(owed, name_counts) : NULL;
    out->header = (Header){.kind = REPLY, .id = counts ? PyLong_AsUnsignedLongLongMask(id) : 0};
    bool has_worked = !PyErr_Occurred() && as_type(counts, CountsType) && begin(channel, out) &&
                      PyDict_DelItem(ledger->owed, owed) == 0 && finish(channel, out);
    if (has_worked && out->body) {
        count((Counts *)counts, ++ledger->number, out->has_device ? channel->device_route : channel->route, 1,
              out->nbytes, out->wire_size);
    }
    Py_XDECREF(counts);
    Py_XDECREF(id);
    return has_worked;
}

/* send(layout, payload, nbytes, reply) */
FAST(Outlet_send) {
    Outgoing out = {.header.kind = MESSAGE};
    bool has_left = takes(given, 4) && (out.body = arguments[0], from_payload(&out, arguments[1], arguments[2])) &&
                    send_message((Outlet *)self, &out, arguments[3]);
    return as_bool(release(&out, has_left));
}

/* try_send(value, reply). The collector is kept out, since it could run any Python code. */
FAST(Outlet_try_send) {
    Outgoing out = {.header.kind = MESSAGE};
    int collects = PyGC_Disable();
    bool has_left = takes(given, 2) && is_free(((Outlet *)self)->ledger) && from_value(&out, arguments[0]) &&
                    send_message((Outlet *)self, &out, arguments[1]);
    if (collects) {
        PyGC_Enable();
    }
    PyObject *result = as_bool(release(&out, has_left));
    return has_left ? finished(((Channel *)((Outlet *)self)->peer)->wire, result) : result;
}

/* transmit(outlet, id, position, cost, layout, payload, reply) */
FAST(Channel_transmit) {
    Outlet *outlet = takes(given, 7) ? as_type(arguments[0], OutletType) : NULL;
    if (!outlet) {
        return NULL;
    }
    Outgoing out = {{.kind = MESSAGE, .id = PyLong_AsUnsignedLongLongMask(arguments[1])}, .key = outlet->key,
                    .body = arguments[4], .payload = arguments[5]};
    long long position = PyErr_Occurred() ? 0 : PyLong_AsLongLong(arguments[2]);
    long long cost = PyErr_Occurred() ? 0 : PyLong_AsLongLong(arguments[3]);
    bool has_left = !PyErr_Occurred() && begin((Channel *)self, &out) &&
                    book((Channel *)self, outlet, &out, position, cost, arguments[6]) && finish((Channel *)self, &out);
    return as_none(release(&out, has_left));
}

/* reply(owed, layout, payload, nbytes) */
FAST(Channel_reply) {
    if (!takes(given, 4)) {
        return NULL;
    }
    Outgoing out = {.body = arguments[1] == Py_None ? NULL : arguments[1]};
    return as_bool(from_payload(&out, out.body ? arguments[2] : EmptyPayload, arguments[3]) &&
                   send_reply((Channel *)self, &out, arguments[0]));
}

/* try_reply(owed, value) */
FAST(Channel_try_reply) {
    Outgoing out = {0};
    int collects = PyGC_Disable();
    bool has_left = takes(given, 2) && is_free(((Channel *)self)->ledger) &&
                    (arguments[1] == Py_None || from_value(&out, arguments[1])) &&
                    send_reply((Channel *)self, &out, arguments[0]);
    if (collects) {
        PyGC_Enable();
    }
    return finished(((Channel *)self)->wire, as_bool(release(&out, has_left)));
}

/* control(body, payload) */
FAST(Channel_control) {
    if (!takes(given, 2)) {
        return NULL;
    }
    Outgoing out = {{.kind = CONTROL}, .body = arguments[0],
                    .payload = arguments[1] == Py_None ? EmptyPayload : arguments[1]};
    return as_none(begin((Channel *)self, &out) && finish((Channel *)self, &out));
}

bool send_acks(Channel *channel) {
    Outgoing out = {{.kind = ACK}, .payload = EmptyPayload};
    return begin(channel, &out) && finish(channel, &out);
}

FAST(Channel_send_acks) {
    (void)arguments;
    return as_none(takes(given, 0) && send_acks((Channel *)self));
}
