import java.time.Duration;
import java.util.Map;
import java.util.Properties;
import org.apache.avro.generic.GenericRecord;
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
 * <p>Where there is a choice, it takes the faster way. It calls Avro itself, and passes the bytes on. Its ids never
 * expire, and it does not compare a repeat with the first record. The store has no cache, which only pays when keys
 * are written more than once.
 */
public class StreamsGate implements Processor<byte[], byte[], byte[], byte[]> {
    static final byte[] SEEN = {1};

    private final OrderReader orders;
    private ProcessorContext<byte[], byte[]> context;
    private KeyValueStore<byte[], byte[]> ids;

    StreamsGate(String registry) {
        orders = new OrderReader(registry, null);
    }

    @Override
    public void init(ProcessorContext<byte[], byte[]> context) {
        this.context = context;
        ids = context.getStateStore("ids");
    }

    @Override
    public void process(Record<byte[], byte[]> record) {
        GenericRecord order = orders.read(record.value());
        byte[] broken = orders.brokenRules(order, "total_amount");
        if (broken != null) {
            send(record, OrderReader.VIOLATIONS, broken, "quarantine");
        } else if (ids.putIfAbsent(OrderReader.bytes(order, "event_id"), SEEN) == null) {
            send(record, OrderReader.GEOHASH, OrderReader.cell(order), "validated");
        }
    }

    private void send(Record<byte[], byte[]> record, String header, byte[] text, String sink) {
        record.headers().add(header, text);
        context.forward(record, sink);
    }

    /** Nearly every look-up is a miss, so the files are few, and both they and the memtable have Bloom filters. */
    public static class Tuned implements RocksDBConfigSetter {
        private final BloomFilter filter = new BloomFilter(10);

        @Override
        public void setConfig(String store, Options options, Map<String, Object> configs) {
            options.setTableFormatConfig(((BlockBasedTableConfig) options.tableFormatConfig()).setFilterPolicy(filter));
            options.setWriteBufferSize(64 << 20);
            options.setMemtablePrefixBloomSizeRatio(0.05);
            options.setMemtableWholeKeyFiltering(true);
        }

        @Override
        public void close(String store, Options options) {
            filter.close();
        }
    }

    static Properties settings(String bootstrap, String application) {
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
        settings.put(StreamsConfig.producerPrefix("transaction.timeout.ms"), 60_000);
        settings.put(StreamsConfig.producerPrefix("batch.size"), 512 * 1024);
        settings.put(StreamsConfig.producerPrefix("linger.ms"), 100);
        settings.put(StreamsConfig.producerPrefix("compression.type"), "lz4");
        return settings;
    }

    /** Gives the processor named `gate` its store, and runs until the process is told to end. */
    static void start(Topology topology, Properties settings) {
        topology.addStateStore(
            Stores.keyValueStoreBuilder(Stores.persistentKeyValueStore("ids"), Serdes.ByteArray(), Serdes.ByteArray()),
            "gate");
        KafkaStreams streams = new KafkaStreams(topology, settings);
        streams.setUncaughtExceptionHandler(error -> {
            error.printStackTrace();
            Runtime.getRuntime().halt(1);
            return null;
        });
        Runtime.getRuntime().addShutdownHook(new Thread(() -> streams.close(Duration.ofSeconds(5))));
        streams.start();
    }

    public static void main(String[] arguments) {
        Topology topology = new Topology()
            .addSource("raw", arguments[3])
            .addProcessor("gate", () -> new StreamsGate(arguments[1]), "raw")
            .addSink("validated", arguments[4], "gate")
            .addSink("quarantine", arguments[5], "gate");
        start(topology, settings(arguments[0], arguments[2]));
    }
}
