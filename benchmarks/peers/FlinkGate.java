import java.nio.file.Path;
import java.time.Duration;
import java.util.Collection;
import java.util.List;
import java.util.Optional;
import org.apache.avro.generic.GenericRecord;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.functions.OpenContext;
import org.apache.flink.api.common.functions.RichFilterFunction;
import org.apache.flink.api.common.serialization.DeserializationSchema;
import org.apache.flink.api.common.state.ValueState;
import org.apache.flink.api.common.state.ValueStateDescriptor;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.lineage.DefaultKafkaDatasetFacet;
import org.apache.flink.connector.kafka.lineage.DefaultKafkaDatasetIdentifier;
import org.apache.flink.connector.kafka.lineage.KafkaDatasetFacet;
import org.apache.flink.connector.kafka.lineage.KafkaDatasetFacetProvider;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.sink.TransactionNamingStrategy;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.enumerator.initializer.OffsetsInitializer;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.core.execution.CheckpointingMode;
import org.apache.flink.state.rocksdb.RocksDBOptionsFactory;
import org.apache.flink.streaming.api.datastream.DataStreamUtils;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.rocksdb.ColumnFamilyOptions;
import org.rocksdb.DBOptions;

/**
 * The gate's job in Flink, on the DataStream API, in a cluster of one slot inside this process.
 *
 * <p>Arguments: bootstrap servers, registry, group, then the input, validated and quarantine topics.
 *
 * <p>Where there is a choice, it takes the faster way. One task holds every key, so the stream is declared keyed
 * with no shuffle: source, state and sink are one chain, and with object reuse no record is serialized or copied
 * between them. One sink writes both topics. Its ids never expire, and it does not compare a repeat with the first.
 */
public class FlinkGate {
    /** A record with its header added. */
    record Checked(ConsumerRecord<byte[], byte[]> raw, String id, boolean valid) {}

    static class Check implements KafkaRecordDeserializationSchema<Checked> {
        private final String registry;
        private transient OrderReader orders;

        Check(String registry) {
            this.registry = registry;
        }

        @Override
        public void open(DeserializationSchema.InitializationContext context) {
            orders = new OrderReader(registry, null);
        }

        @Override
        public void deserialize(ConsumerRecord<byte[], byte[]> raw, Collector<Checked> out) {
            GenericRecord order = orders.read(raw.value());
            byte[] broken = orders.brokenRules(order, "total_amount");
            if (broken == null) raw.headers().add(OrderReader.GEOHASH, OrderReader.cell(order));
            else raw.headers().add(OrderReader.VIOLATIONS, broken);
            out.collect(new Checked(raw, order.get("event_id").toString(), broken == null));
        }

        @Override
        public TypeInformation<Checked> getProducedType() {
            return Types.GENERIC(Checked.class);
        }
    }

    static class DropRepeats extends RichFilterFunction<Checked> {
        private transient ValueState<Boolean> seen;

        @Override
        public void open(OpenContext context) {
            seen = getRuntimeContext().getState(new ValueStateDescriptor<>("seen", Types.BOOLEAN));
        }

        @Override
        public boolean filter(Checked order) throws Exception {
            if (!order.valid()) return true;
            if (seen.value() != null) return false;
            seen.update(true);
            return true;
        }
    }

    /** It names its topics, so that the sink can reuse a pool of transactional ids and their producers. */
    record Route(String validated, String quarantine)
            implements KafkaRecordSerializationSchema<Checked>, KafkaDatasetFacetProvider {
        @Override
        public ProducerRecord<byte[], byte[]> serialize(Checked order, KafkaSinkContext context, Long time) {
            ConsumerRecord<byte[], byte[]> raw = order.raw();
            String topic = order.valid() ? validated : quarantine;
            return new ProducerRecord<>(topic, raw.partition(), time, raw.key(), raw.value(), raw.headers());
        }

        @Override
        public Optional<KafkaDatasetFacet> getKafkaDatasetFacet() {
            var topics = DefaultKafkaDatasetIdentifier.ofTopics(List.of(validated, quarantine));
            return Optional.of(new DefaultKafkaDatasetFacet(topics));
        }
    }

    /** Nearly every look-up is a miss, so the memtable has a Bloom filter, as the files do by a setting. */
    public static class Tuned implements RocksDBOptionsFactory {
        @Override
        public DBOptions createDBOptions(DBOptions options, Collection<AutoCloseable> handles) {
            return options;
        }

        @Override
        public ColumnFamilyOptions createColumnOptions(ColumnFamilyOptions options, Collection<AutoCloseable> handles) {
            return options.setMemtablePrefixBloomSizeRatio(0.05).setMemtableWholeKeyFiltering(true);
        }
    }

    private static Configuration settings() {
        Configuration settings = new Configuration();
        Path here = Path.of("").toAbsolutePath();
        settings.setString("pipeline.object-reuse", "true");
        settings.setString("restart-strategy.type", "none");
        settings.setString("state.backend.type", "rocksdb");
        settings.setString("state.backend.rocksdb.use-bloom-filter", "true");
        settings.setString("state.backend.rocksdb.options-factory", Tuned.class.getName());
        settings.setString("state.backend.rocksdb.compression.per.level", "NO_COMPRESSION");
        settings.setString("taskmanager.memory.managed.size", "512m");
        settings.setString("execution.checkpointing.incremental", "true");
        settings.setString("execution.checkpointing.dir", here.resolve("checkpoints").toUri().toString());
        settings.setString("io.tmp.dirs", here.toString());
        settings.setString("rest.bind-port", "0");
        for (String host : new String[] {"rest.bind-address", "jobmanager.bind-host", "taskmanager.bind-host"}) {
            settings.setString(host, "127.0.0.1");
        }
        return settings;
    }

    public static void main(String[] arguments) throws Exception {
        String bootstrap = arguments[0], group = arguments[2];
        KafkaSource<Checked> source = KafkaSource.<Checked>builder()
            .setBootstrapServers(bootstrap)
            .setGroupId(group)
            .setTopics(arguments[3])
            .setStartingOffsets(OffsetsInitializer.earliest())
            .setDeserializer(new Check(arguments[1]))
            .setProperty("isolation.level", "read_committed")
            .setProperty("max.poll.records", "5000")
            .setProperty("enable.metrics.push", "false")
            .setProperty("register.consumer.metrics", "false")
            .build();
        KafkaSink<Checked> sink = KafkaSink.<Checked>builder()
            .setBootstrapServers(bootstrap)
            .setRecordSerializer(new Route(arguments[4], arguments[5]))
            .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
            .setTransactionalIdPrefix(group)
            .setTransactionNamingStrategy(TransactionNamingStrategy.POOLING)
            .setProperty("transaction.timeout.ms", "60000")
            .setProperty("batch.size", String.valueOf(512 * 1024))
            .setProperty("linger.ms", "100")
            .setProperty("compression.type", "lz4")
            .setProperty("retry.backoff.ms", "10")
            .setProperty("enable.metrics.push", "false")
            .setProperty("register.producer.metrics", "false")
            .build();
        StreamExecutionEnvironment flink = StreamExecutionEnvironment.createLocalEnvironment(1, settings());
        flink.enableCheckpointing(1_000, CheckpointingMode.EXACTLY_ONCE);
        var orders = flink.fromSource(source, WatermarkStrategy.noWatermarks(), "raw");
        DataStreamUtils.reinterpretAsKeyedStream(orders, Checked::id, Types.STRING).filter(new DropRepeats()).sinkTo(sink);
        flink.execute("gate");
    }
}
