import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.StreamReadFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.google.protobuf.CodedInputStream;
import com.google.protobuf.UnsafeByteOperations;
import com.networknt.schema.OutputFormat;
import com.networknt.schema.Schema;
import com.networknt.schema.SchemaRegistry;
import com.networknt.schema.SpecificationVersion;
import java.io.IOException;
import org.apache.avro.generic.GenericRecord;
import org.apache.avro.util.Utf8;

/** Reads an order in a format besides Avro, into a record that the peer's rules take. */
interface OrderFormats {
    void read(byte[] value, GenericRecord order) throws IOException;

    /** By the registry's name for the format. */
    static OrderFormats of(String format, String schema) {
        return format.equals("JSON") ? jsonSchema(schema) : OrderFormats::protobuf;
    }

    /** Jackson's tree, judged by the validator of networknt, which is asked for no messages. */
    private static OrderFormats jsonSchema(String text) {
        ObjectMapper json = new ObjectMapper(JsonFactory.builder()
            .enable(StreamReadFeature.USE_FAST_DOUBLE_PARSER).enable(StreamReadFeature.STRICT_DUPLICATE_DETECTION).build());
        Schema schema;
        try {
            schema = SchemaRegistry.withDefaultDialect(SpecificationVersion.DRAFT_7).getSchema(json.readTree(text));
        } catch (IOException error) {
            throw new IllegalArgumentException(error);
        }
        return (value, order) -> {
            JsonNode tree = json.readTree(value, 5, value.length - 5);
            if (!schema.validate(tree, OutputFormat.BOOLEAN)) throw new IOException("an order breaks its schema");
            for (int at = 0; at < 9; at++) {
                JsonNode field = tree.path(order.getSchema().getFields().get(at).name());
                order.put(at, field.isTextual() ? new Utf8(field.textValue()) : at == 5 ? field.longValue() : field.numberValue());
            }
        };
    }

    String[] STATUSES = {"STATUS_UNSPECIFIED", "CREATED", "PAID", "SHIPPED", "CANCELLED"};
    Object[] DEFAULTS = {new Utf8(), new Utf8(), null, null, STATUSES[0], 0L, new Utf8(), null, null, null};

    /** The loop that protoc generates for order.proto, but it builds no message, and skips the time. */
    private static void protobuf(byte[] value, GenericRecord order) throws IOException {
        for (int at = 0; at < DEFAULTS.length; at++) order.put(at, DEFAULTS[at]);
        CodedInputStream input = CodedInputStream.newInstance(value, 6, value.length - 6);
        for (int tag; (tag = input.readTag()) != 0; ) {
            int at = (tag >>> 3) - 1;
            switch (tag) {
                case 10, 18, 26, 34, 58 -> {
                    byte[] text = input.readByteArray();
                    if (!UnsafeByteOperations.unsafeWrap(text).isValidUtf8()) throw new IOException("not UTF-8");
                    order.put(at, new Utf8(text));
                }
                case 40 -> order.put(at, STATUSES[input.readEnum()]);
                case 48 -> order.put(at, input.readInt64());
                case 65, 73 -> order.put(at, input.readDouble());
                default -> input.skipField(tag);
            }
        }
    }
}
