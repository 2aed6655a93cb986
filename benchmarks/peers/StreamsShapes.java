import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import com.fasterxml.jackson.core.StreamReadFeature;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.security.GeneralSecurityException;
import java.util.HashMap;
import java.util.HexFormat;
import java.util.Map;
import java.util.Optional;
import java.util.Properties;
import java.util.Set;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import org.apache.avro.LogicalTypes;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericDatumWriter;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.BinaryEncoder;
import org.apache.avro.io.EncoderFactory;
import org.apache.avro.util.Utf8;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.StreamPartitioner;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;

/**
 * StreamsGate for any schema that holds an order's fields, with the same settings and store.
 *
 * <p>Arguments: bootstrap servers, registry, application id, the input topic, then NAME=VALUE for each of: `schema`
 * (the stream's id), `read` (the id of a schema with the fields that the job needs), `partitions`, and the topics
 * `validated` and `quarantine`. Optional: `input=json`; a `format` besides Avro, with the id of its `writer`;
 * an `inbox` topic, for records that are not on their home
 * partition; a `masked` topic with its `secret`; a `converted` topic with the id of its `next` schema.
 *
 * <p>Avro's reader skips the other fields, and a record's bytes are passed on wherever the gate passes them on.
 */
public class StreamsShapes implements Processor<byte[], byte[], byte[], byte[]> {
    private static final ObjectMapper JSON =
        new ObjectMapper(JsonFactory.builder().enable(StreamReadFeature.USE_FAST_DOUBLE_PARSER).build());
    /** Where the record in hand goes. There is one thread, and a sink asks before `forward` returns. */
    private static Optional<Set<Integer>> partition;

    private final String registry;
    private final boolean json, inbox;
    private final int partitions;
    private final Writer own, next;
    private final Mac mac;
    private final OrderReader orders;
    private final OrderFormats format;
    private final Map<Integer, Boolean> inMicros = new HashMap<>();
    private ObjectNode unknown;
    private ProcessorContext<byte[], byte[]> context;
    private KeyValueStore<byte[], byte[]> ids;

    /** Writes records of one schema, behind the registry's prefix. */
    private static class Writer {
        final Schema schema;
        final GenericRecord scratch;
        private final byte[] prefix;
        private final GenericDatumWriter<GenericRecord> writer;
        private final ByteArrayOutputStream bytes = new ByteArrayOutputStream();
        private final BinaryEncoder encoder = EncoderFactory.get().binaryEncoder(bytes, null);

        Writer(String registry, int id) {
            schema = OrderReader.fetch(registry, id);
            scratch = new GenericData.Record(schema);
            prefix = ByteBuffer.allocate(5).putInt(1, id).array();
            writer = new GenericDatumWriter<>(schema);
        }

        byte[] write(GenericRecord order) throws IOException {
            bytes.reset();
            encoder.writeFixed(prefix);
            writer.write(order, encoder);
            encoder.flush();
            return bytes.toByteArray();
        }
    }

    StreamsShapes(String registry, Map<String, String> options) {
        this.registry = registry;
        json = "json".equals(options.get("input"));
        inbox = options.containsKey("inbox");
        partitions = Integer.parseInt(options.get("partitions"));
        own = new Writer(registry, Integer.parseInt(options.get("schema")));
        next = options.containsKey("next") ? new Writer(registry, Integer.parseInt(options.get("next"))) : null;
        mac = options.containsKey("secret") ? hmac(options.get("secret")) : null;
        format = options.containsKey("format")
            ? OrderFormats.of(options.get("format"), OrderReader.fetchText(registry, Integer.parseInt(options.get("writer"))))
            : null;
        orders = new OrderReader(registry, OrderReader.fetch(registry, Integer.parseInt(options.get("read"))));
    }

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        ids = context.getStateStore("ids");
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        try {
            route(record);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private void route(Record<byte[], byte[]> record) throws IOException {
        int here = context.taskId().partition();
        partition = Optional.of(Set.of(here));
        if (format != null) format.read(record.value(), own.scratch);
        GenericRecord order = format != null ? own.scratch : json ? parse(record.value()) : orders.read(record.value());
        byte[] broken = orders.brokenRules(order, "total_amount");
        if (broken == null && next != null) broken = orders.brokenRules(convert(order), "net_amount");
        if (broken != null) {
            record.headers().add(OrderReader.VIOLATIONS, broken);
            context.forward(record, "quarantine");
            return;
        }
        int home = inbox ? Utils.toPositive(Utils.murmur2(OrderReader.bytes(order, "order_id"))) % partitions : here;
        if (home != here) {
            partition = Optional.of(Set.of(home));
            context.forward(record, "inbox");
        } else if (ids.putIfAbsent(OrderReader.bytes(order, "event_id"), StreamsGate.SEEN) == null) {
            accept(record, order);
        }
    }

    private void accept(Record<byte[], byte[]> record, GenericRecord order) throws IOException {
        record.headers().add(OrderReader.GEOHASH, OrderReader.cell(order));
        if (unknown != null) record.headers().add("headrace.unknown-fields", JSON.writeValueAsBytes(unknown));
        boolean micros = !json && format == null && inMicros.computeIfAbsent(OrderReader.schemaId(record.value()), this::hasMicros);
        if (micros) order.put("event_time", (Long) order.get("event_time") / 1_000);
        context.forward(json || micros ? record.withValue(own.write(order)) : record, "validated");
        if (next != null) context.forward(record.withValue(next.write(next.scratch)), "converted");
        if (mac != null) {
            order.put("customer_email", new Utf8(digest(OrderReader.bytes(order, "customer_email"))));
            context.forward(new Record<>(digest(record.key()), own.write(order), record.timestamp(), record.headers()), "masked");
        }
    }

    /** Avro's reader takes one unit of time for another as it is. */
    private boolean hasMicros(int id) {
        Schema time = OrderReader.fetch(registry, id).getField("event_time").schema();
        return time.getLogicalType() instanceof LogicalTypes.TimestampMicros;
    }

    private GenericRecord convert(GenericRecord order) {
        for (Schema.Field field : next.schema.getFields()) next.scratch.put(field.pos(), order.get(field.pos()));
        next.scratch.put("net_amount", Math.round((Long) order.get("total_amount") / 1.19));
        return next.scratch;
    }

    /** Jackson's streaming parser, straight into the record. Keys that the schema lacks go into `unknown`. */
    private GenericRecord parse(byte[] value) throws IOException {
        unknown = null;
        for (int at = own.schema.getFields().size(); at-- > 0; ) own.scratch.put(at, null);
        try (JsonParser parser = JSON.createParser(value)) {
            parser.nextToken();
            for (String name; (name = parser.nextFieldName()) != null; ) {
                Schema.Field field = own.schema.getField(name);
                JsonToken token = parser.nextToken();
                if (field == null) {
                    if (unknown == null) unknown = JSON.createObjectNode();
                    unknown.set(name, parser.readValueAsTree());
                } else if (token != JsonToken.VALUE_NULL) {
                    own.scratch.put(field.pos(), scalar(parser, field.schema()));
                }
            }
        }
        return own.scratch;
    }

    private static Object scalar(JsonParser parser, Schema type) throws IOException {
        return switch (type.getType()) {
            case UNION -> scalar(parser, type.getTypes().get(1));
            case STRING -> new Utf8(parser.getText());
            case ENUM -> new GenericData.EnumSymbol(type, parser.getText());
            case LONG -> parser.getLongValue();
            case DOUBLE -> parser.getDoubleValue();
            default -> throw new IOException("no JSON shape has a field of type " + type);
        };
    }

    private byte[] digest(byte[] data) {
        return HexFormat.of().formatHex(mac.doFinal(data)).getBytes(StandardCharsets.ISO_8859_1);
    }

    private static Mac hmac(String secret) {
        try {
            Mac mac = Mac.getInstance("HmacSHA256");
            mac.init(new SecretKeySpec(secret.getBytes(StandardCharsets.UTF_8), "HmacSHA256"));
            return mac;
        } catch (GeneralSecurityException error) {
            throw new IllegalStateException(error);
        }
    }

    public static void main(String[] arguments) {
        Map<String, String> options = new HashMap<>();
        for (int at = 4; at < arguments.length; at++) {
            String[] pair = arguments[at].split("=", 2);
            options.put(pair[0], pair[1]);
        }
        String inbox = options.get("inbox");
        Topology topology = new Topology()
            .addSource("raw", inbox == null ? new String[] {arguments[3]} : new String[] {arguments[3], inbox})
            .addProcessor("gate", () -> new StreamsShapes(arguments[1], options), "raw");
        StreamPartitioner<byte[], byte[]> partitioner = (topic, key, value, count) -> partition;
        for (String sink : new String[] {"validated", "quarantine", "inbox", "masked", "converted"}) {
            if (options.containsKey(sink)) topology.addSink(sink, options.get(sink), partitioner, "gate");
        }
        Properties settings = StreamsGate.settings(arguments[0], arguments[2]);
        // It need not wait for the other topic of a task, to take their records in order of time.
        if (inbox != null) settings.put(StreamsConfig.MAX_TASK_IDLE_MS_CONFIG, StreamsConfig.MAX_TASK_IDLE_MS_DISABLED);
        StreamsGate.start(topology, settings);
    }
}
