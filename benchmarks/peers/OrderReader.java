import ch.hsr.geohash.GeoHash;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.URI;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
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

/** What the JVM peers share: Avro's fast reader, with one decoder and one record for all, and the five rules. */
class OrderReader {
    static final String GEOHASH = "headrace.geohash", VIOLATIONS = "headrace.violations";
    private static final Set<Utf8> CURRENCIES = Set.of(new Utf8("EUR"), new Utf8("GBP"), new Utf8("USD"));

    private final String registry;
    private final Schema schema;
    private final Map<Integer, DatumReader<GenericRecord>> readers = new HashMap<>();
    private final Matcher email = Pattern.compile("^[^@ ]+@[^@ ]+$").matcher("");
    private BinaryDecoder decoder;
    private GenericRecord order;

    /** With no schema, each record is read by its writer's. */
    OrderReader(String registry, Schema schema) {
        this.registry = registry;
        this.schema = schema;
    }

    /** The next call overwrites the record. */
    GenericRecord read(byte[] value) {
        decoder = DecoderFactory.get().binaryDecoder(value, 5, value.length - 5, decoder);
        try {
            return order = readers.computeIfAbsent(schemaId(value), this::reader).read(order, decoder);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** As a JSON list, or null if it breaks none. */
    byte[] brokenRules(GenericRecord order, String amountField) {
        StringJoiner broken = new StringJoiner(",", "[", "]");
        Object address = order.get("customer_email");
        long amount = (Long) order.get(amountField);
        if (order.get("customer_id") == null) broken.add("{\"rule\":\"customer_id\"}");
        if (address != null && !email.reset(address.toString()).matches()) broken.add("{\"rule\":\"email\"}");
        if (amount < 0) broken.add("{\"rule\":\"amount\"}");
        if (!CURRENCIES.contains(order.get("currency"))) broken.add("{\"rule\":\"currency\"}");
        if (amount == 0 && order.get("status").toString().equals("PAID")) broken.add("{\"rule\":\"paid\"}");
        return broken.length() > 2 ? broken.toString().getBytes(StandardCharsets.UTF_8) : null;
    }

    static byte[] bytes(GenericRecord order, String field) {
        Utf8 text = (Utf8) order.get(field);
        return Arrays.copyOf(text.getBytes(), text.getByteLength());
    }

    static byte[] cell(GenericRecord order) {
        double lat = (Double) order.get("lat"), lon = (Double) order.get("lon");
        return GeoHash.geoHashStringWithCharacterPrecision(lat, lon, 7).getBytes(StandardCharsets.UTF_8);
    }

    static int schemaId(byte[] value) {
        return ByteBuffer.wrap(value).getInt(1);
    }

    static Schema fetch(String registry, int id) {
        return new Schema.Parser().parse(fetchText(registry, id));
    }

    static String fetchText(String registry, int id) {
        try (var reply = URI.create(registry + "/schemas/ids/" + id).toURL().openStream()) {
            return new ObjectMapper().readTree(reply).get("schema").asText();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    @SuppressWarnings("unchecked")
    private DatumReader<GenericRecord> reader(int id) {
        Schema writer = fetch(registry, id);
        return new GenericData().setFastReaderEnabled(true).createDatumReader(writer, schema == null ? writer : schema);
    }
}
