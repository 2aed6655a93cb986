import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Set;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.TopicExistsException;
import org.apache.kafka.common.header.internals.RecordHeaders;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.storage.SimpleHeaderConverter;

/**
 * Runs a Debezium connector for each properties file named, and writes its events as a Kafka Connect worker does:
 * with JsonConverter and the default header converter, to topics that it creates, at least once.
 */
public class DebeziumToKafka implements DebeziumEngine.ChangeConsumer<ChangeEvent<SourceRecord, SourceRecord>> {
    private final JsonConverter keys = new JsonConverter();
    private final JsonConverter values = new JsonConverter();
    private final SimpleHeaderConverter headers = new SimpleHeaderConverter();
    private final Set<String> topics = new HashSet<>();
    private final KafkaProducer<byte[], byte[]> producer;
    private final Admin admin;
    private final Map<String, String> topicConfig;
    private final int partitions;
    private final long flushIntervalMs;
    private long flushedAt = System.currentTimeMillis();

    DebeziumToKafka(Properties settings) {
        keys.configure(under("key.converter.", settings), true);
        values.configure(under("value.converter.", settings), false);
        Map<String, Object> client = new HashMap<>(under("producer.", settings));
        producer = new KafkaProducer<>(client, new ByteArraySerializer(), new ByteArraySerializer());
        admin = Admin.create(client);
        topicConfig = under("topic.creation.default.", settings);
        partitions = Integer.parseInt(topicConfig.remove("partitions"));
        flushIntervalMs = Long.parseLong(settings.getProperty("offset.flush.interval.ms", "60000"));
    }

    public static void main(String[] files) throws Exception {
        for (String file : files) {
            Properties settings = new Properties();
            settings.load(Files.newBufferedReader(Path.of(file)));
            new Thread(DebeziumEngine.create(Connect.class)
                .using(settings)
                .notifying(new DebeziumToKafka(settings))
                .using(DebeziumToKafka::stopped)
                .build()).start();
        }
        // Standard input ends with the process that started this one.
        System.in.readAllBytes();
        Runtime.getRuntime().halt(0);
    }

    private static void stopped(boolean success, String message, Throwable error) {
        System.err.println(message);
        if (error != null) {
            error.printStackTrace();
        }
        Runtime.getRuntime().halt(1);
    }

    /** An offset may be stored only once Kafka has acknowledged its event. */
    @Override
    public void handleBatch(
            List<ChangeEvent<SourceRecord, SourceRecord>> events,
            DebeziumEngine.RecordCommitter<ChangeEvent<SourceRecord, SourceRecord>> committer)
            throws InterruptedException {
        try {
            List<Future<?>> writes = new ArrayList<>();
            for (var event : events) {
                create(event.destination());
                writes.add(producer.send(converted(event.value())));
            }
            for (var write : writes) {
                write.get();
            }
        } catch (ExecutionException error) {
            throw new IllegalStateException(error);
        }
        // The engine stores an offset almost at once. Kafka Connect does so at an interval, and so repeats more.
        if (System.currentTimeMillis() - flushedAt >= flushIntervalMs) {
            for (var event : events) {
                committer.markProcessed(event);
            }
            committer.markBatchFinished();
            flushedAt = System.currentTimeMillis();
        }
    }

    private ProducerRecord<byte[], byte[]> converted(SourceRecord record) {
        String topic = record.topic();
        RecordHeaders written = new RecordHeaders();
        for (var header : record.headers()) {
            written.add(header.key(), headers.fromConnectHeader(topic, header.key(), header.schema(), header.value()));
        }
        return new ProducerRecord<>(
            topic,
            record.kafkaPartition(),
            record.timestamp(),
            keys.fromConnectData(topic, record.keySchema(), record.key()),
            values.fromConnectData(topic, record.valueSchema(), record.value()),
            written);
    }

    private void create(String topic) throws InterruptedException, ExecutionException {
        if (topics.add(topic)) {
            try {
                admin.createTopics(List.of(new NewTopic(topic, partitions, (short) 1).configs(topicConfig))).all().get();
            } catch (ExecutionException error) {
                if (!(error.getCause() instanceof TopicExistsException)) {
                    throw error;
                }
            }
        }
    }

    private static Map<String, String> under(String prefix, Properties settings) {
        Map<String, String> found = new HashMap<>();
        for (String name : settings.stringPropertyNames()) {
            if (name.startsWith(prefix)) {
                found.put(name.substring(prefix.length()), settings.getProperty(name));
            }
        }
        return found;
    }
}
