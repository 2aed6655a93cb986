import ch.hsr.geohash.GeoHash;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import java.util.StringJoiner;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.io.BinaryDecoder;
import org.apache.avro.io.DatumReader;
import org.apache.avro.io.DecoderFactory;
import org.apache.avro.util.Utf8;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsConfig;
import org.apache.kafka.streams.Topology;
import org.apache.kafka.streams.processor.api.Processor;
import org.apache.kafka.streams.processor.api.ProcessorContext;
import org.apache.kafka.streams.processor.api.Record;
import org.apache.kafka.streams.state.KeyValueStore;
import org.apache.kafka.streams.state.RocksDBConfigSetter;
import org.apache.kafka.streams.state.Stores;
import org.rocksdb.BlockBasedTableConfig;
import org.rocksdb.BloomFilter;
import org.rocksdb.Options;

/**
 * The gate's job in Kafka Streams, on the Processor API.
 *
 * <p>Arguments: bootstrap servers, registry, application id, then the input, validated and quarantine topics.
 *
 * <p>Where there is a choice, it takes the faster way. It calls Avro's fast reader itself, with one decoder and
 * one record for all, and passes the bytes on. Its ids never expire, and it does not compare a repeat with the
 * first record. The store has no cache, which only pays when keys are written more than once.
 */
public class StreamsGate implements Processor<byte[], byte[], byte[], byte[]> {
    private static final byte[] SEEN = {1};
    private static final Set<Utf8> CURRENCIES = Set.of(new Utf8("EUR"), new Utf8("GBP"), new Utf8("USD"));

    private final String registry;
    private final Map<Integer, DatumReader<GenericRecord>> readers = new HashMap<>();
    private final Matcher email = Pattern.compile("^[^@ ]+@[^@ ]+$").matcher("");
    private BinaryDecoder decoder;
    private GenericRecord order;
    private ProcessorContext<byte[], byte[]> context;
    private KeyValueStore<byte[], byte[]> ids;

    StreamsGate(String registry) {
        this.registry = registry;
    }

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        ids = context.getStateStore("ids");
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        decode(record.value());
        StringJoiner broken = brokenRules();
        if (broken.length() > 2) {
            send(record, "headrace.violations", broken.toString(), "quarantine");
            return;
        }
        Utf8 event = (Utf8) order.get("event_id");
        if (ids.putIfAbsent(Arrays.copyOf(event.getBytes(), event.getByteLength()), SEEN) == null) {
            double lat = (Double) order.get("lat"), lon = (Double) order.get("lon");
            send(record, "headrace.geohash", GeoHash.geoHashStringWithCharacterPrecision(lat, lon, 7), "validated");
        }
    }

    private void send(Record<byte[], byte[]> record, String header, String text, String sink) {
        record.headers().add(header, text.getBytes(StandardCharsets.UTF_8));
        context.forward(record, sink);
    }

    private void decode(byte[] value) {
        decoder = DecoderFactory.get().binaryDecoder(value, 5, value.length - 5, decoder);
        try {
            order = readers.computeIfAbsent(ByteBuffer.wrap(value).getInt(1), this::reader).read(order, decoder);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    @SuppressWarnings("unchecked")
    private DatumReader<GenericRecord> reader(int id) {
        try (var reply = URI.create(registry + "/schemas/ids/" + id).toURL().openStream()) {
            Schema schema = new Schema.Parser().parse(new ObjectMapper().readTree(reply).get("schema").asText());
            return new GenericData().setFastReaderEnabled(true).createDatumReader(schema);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private StringJoiner brokenRules() {
        StringJoiner broken = new StringJoiner(",", "[", "]");
        Object address = order.get("customer_email");
        long amount = (Long) order.get("total_amount");
        if (order.get("customer_id") == null) broken.add("{\"rule\":\"customer_id\"}");
        if (address != null && !email.reset(address.toString()).matches()) broken.add("{\"rule\":\"email\"}");
        if (amount < 0) broken.add("{\"rule\":\"total_amount\"}");
        if (!CURRENCIES.contains(order.get("currency"))) broken.add("{\"rule\":\"currency\"}");
        if (amount == 0 && order.get("status").toString().equals("PAID")) broken.add("{\"rule\":\"paid\"}");
        return broken;
    }

    /** Nearly every look-up is a miss, so both the files and the memtable have Bloom filters. */
    public static class Tuned implements RocksDBConfigSetter {
        private final BloomFilter filter = new BloomFilter(10);

        @Override
        public void setConfig(String store, Options options, Map<String, Object> configs) {
            options.setTableFormatConfig(((BlockBasedTableConfig) options.tableFormatConfig()).setFilterPolicy(filter));
            options.setMemtablePrefixBloomSizeRatio(0.05);
            options.setMemtableWholeKeyFiltering(true);
        }

        @Override
        public void close(String store, Options options) {
            filter.close();
        }
    }

    private static Properties settings(String bootstrap, String application) {
        Properties settings = new Properties();
        settings.put(StreamsConfig.BOOTSTRAP_SERVERS_CONFIG, bootstrap);
        settings.put(StreamsConfig.APPLICATION_ID_CONFIG, application);
        settings.put(StreamsConfig.PROCESSING_GUARANTEE_CONFIG, StreamsConfig.EXACTLY_ONCE_V2);
        settings.put(StreamsConfig.NUM_STREAM_THREADS_CONFIG, 1);
        settings.put(StreamsConfig.STATE_DIR_CONFIG, "state");
        settings.put(StreamsConfig.COMMIT_INTERVAL_MS_CONFIG, 1_000);
        settings.put(StreamsConfig.BUFFERED_RECORDS_PER_PARTITION_CONFIG, 20_000);
        settings.put(StreamsConfig.DEFAULT_KEY_SERDE_CLASS_CONFIG, Serdes.ByteArraySerde.class);
        settings.put(StreamsConfig.DEFAULT_VALUE_SERDE_CLASS_CONFIG, Serdes.ByteArraySerde.class);
        settings.put(StreamsConfig.ROCKSDB_CONFIG_SETTER_CLASS_CONFIG, Tuned.class);
        settings.put(StreamsConfig.ENABLE_METRICS_PUSH_CONFIG, false);
        settings.put(StreamsConfig.consumerPrefix("max.poll.records"), 5_000);
        settings.put(StreamsConfig.producerPrefix("batch.size"), 512 * 1024);
        settings.put(StreamsConfig.producerPrefix("linger.ms"), 100);
        settings.put(StreamsConfig.producerPrefix("compression.type"), "lz4");
        return settings;
    }

    public static void main(String[] arguments) {
        Topology topology = new Topology()
            .addSource("raw", arguments[3])
            .addProcessor("gate", () -> new StreamsGate(arguments[1]), "raw")
            .addStateStore(
                Stores.keyValueStoreBuilder(Stores.persistentKeyValueStore("ids"), Serdes.ByteArray(), Serdes.ByteArray()),
                "gate")
            .addSink("validated", arguments[4], "gate")
            .addSink("quarantine", arguments[5], "gate");
        KafkaStreams streams = new KafkaStreams(topology, settings(arguments[0], arguments[2]));
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        Runtime.getRuntime().addShutdownHook(new Thread(() -> streams.close(Duration.ofSeconds(5))));
        streams.start();
    }
}
