//! The OpenAPI description, with the comments of the proto files.

use std::collections::HashMap;

use prost_reflect::{EnumDescriptor, FieldDescriptor, FileDescriptor, Kind, MessageDescriptor, MethodDescriptor};
use serde_json::{Map, Value, json};

use super::codec::Codec;
use crate::service::API;

const PACKAGE: &str = "cidrd.v1";
const STREAMS: &str = "This is a stream of the Connect protocol. Each message stands behind a byte of flags and four bytes \
    of length. The status is 200, and the reply's last frame has the flag 2 and any error.";

/// By file and by the path of a declaration in it.
struct Comments(HashMap<(String, Vec<i32>), String>);

pub fn describe() -> Value {
    let comments = Comments::read();
    let service = API.get_service_by_name(cidrd::proto::SERVICE).expect("the build compiled it");
    let path = |method: MethodDescriptor| {
        (format!("/{}/{}", service.full_name(), method.name()), json!({"post": comments.operation(&method)}))
    };
    let messages = API.all_messages().filter(|it| it.package_name() == PACKAGE && !it.is_map_entry());
    let enums = API.all_enums().filter(|it| it.package_name() == PACKAGE);
    let mut schemas = Map::from_iter(messages.map(|it| (it.name().to_owned(), comments.message(&it))));
    schemas.extend(enums.map(|it| (it.name().to_owned(), comments.choices(&it))));
    schemas.insert("Error".into(), error());
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "cidrd",
            "version": env!("CARGO_PKG_VERSION"),
            "description": comments.of(&service.parent_file(), service.path()),
        },
        "security": [{}, {"token": []}],
        "paths": Map::from_iter(service.methods().map(path)),
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    })
}

impl Comments {
    fn read() -> Self {
        let mut comments = HashMap::new();
        for file in API.files().filter(|file| file.package_name() == PACKAGE) {
            for place in file.file_descriptor_proto().source_code_info.iter().flat_map(|info| &info.location) {
                let lines = place.leading_comments().lines().map(|line| line.strip_prefix(' ').unwrap_or(line));
                let text = Vec::from_iter(lines).join("\n");
                comments.extend((!text.is_empty()).then(|| ((file.name().to_owned(), place.path.clone()), text)));
            }
        }
        Self(comments)
    }

    fn of(&self, file: &FileDescriptor, path: &[i32]) -> &str {
        self.0.get(&(file.name().to_owned(), path.to_vec())).map_or("", |text| text)
    }

    fn operation(&self, method: &MethodDescriptor) -> Value {
        let is_stream = method.is_client_streaming() || method.is_server_streaming();
        let content = |message: MessageDescriptor| json!({Codec::Json.content_type(is_stream): {"schema": reference(message.name())}});
        let about = self.of(&method.parent_file(), method.path());
        json!({
            "operationId": method.name(),
            "tags": [if is_stream { "streams" } else { "calls" }],
            "description": if is_stream { format!("{about}\n\n{STREAMS}") } else { about.to_owned() },
            "requestBody": {"required": true, "content": content(method.input())},
            "responses": {
                "200": {"description": "The reply", "content": content(method.output())},
                "default": {"description": "An error", "content": {"application/json": {"schema": reference("Error")}}},
            },
        })
    }

    fn message(&self, message: &MessageDescriptor) -> Value {
        let file = message.parent_file();
        let property =
            |it: FieldDescriptor| (it.json_name().to_owned(), described(field(&it), self.of(&file, it.path())));
        let schema = json!({"type": "object", "properties": Map::from_iter(message.fields().map(property))});
        described(schema, self.of(&file, message.path()))
    }

    fn choices(&self, choices: &EnumDescriptor) -> Value {
        let file = choices.parent_file();
        let explained = choices.values().filter(|it| !self.of(&file, it.path()).is_empty());
        let lines = explained.map(|it| format!("\n- {}: {}", it.name(), self.of(&file, it.path())));
        let about = self.of(&file, choices.path()).to_owned() + &String::from_iter(lines);
        let names = Vec::from_iter(choices.values().map(|it| it.name().to_owned()));
        described(json!({"type": "string", "enum": names}), about.trim())
    }
}

fn described(mut schema: Value, about: &str) -> Value {
    if !about.is_empty() {
        schema["description"] = about.into();
    }
    schema
}

fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn field(field: &FieldDescriptor) -> Value {
    match field.kind() {
        Kind::Message(entry) if field.is_map() => {
            json!({"type": "object", "additionalProperties": value(entry.map_entry_value_field().kind())})
        }
        kind if field.is_list() => json!({"type": "array", "items": value(kind)}),
        kind => value(kind),
    }
}

/// As protobuf writes it in JSON.
fn value(kind: Kind) -> Value {
    let text = |format: &str| json!({"type": "string", "format": format});
    match kind {
        Kind::Message(message) => match message.full_name() {
            "google.protobuf.Timestamp" => text("date-time"),
            "google.protobuf.Duration" => json!({"type": "string", "pattern": r"^-?[0-9]+(\.[0-9]{1,9})?s$"}),
            "google.protobuf.FieldMask" => text("field-mask"),
            _ => reference(message.name()),
        },
        Kind::Enum(choices) => reference(choices.name()),
        Kind::String => json!({"type": "string"}),
        Kind::Bytes => text("byte"),
        Kind::Bool => json!({"type": "boolean"}),
        Kind::Double | Kind::Float => json!({"type": "number"}),
        Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => json!({"type": "integer", "format": "int32"}),
        Kind::Uint32 | Kind::Fixed32 => json!({"type": "integer", "minimum": 0, "maximum": u32::MAX}),
        Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 => json!({"type": "string", "pattern": "^-?[0-9]{1,19}$"}),
        Kind::Uint64 | Kind::Fixed64 => json!({"type": "string", "pattern": "^[0-9]{1,20}$"}),
    }
}

fn error() -> Value {
    let text = |about: &str| json!({"type": "string", "description": about});
    let info = json!({
        "reason": text("The stable cause, such as POOL_EXHAUSTED."),
        "domain": text("cidrd.io"),
        "metadata": {"type": "object", "additionalProperties": {"type": "string"}},
    });
    let detail = json!({
        "type": text("google.rpc.ErrorInfo"),
        "value": text("That message, in base64."),
        "debug": {"type": "object", "description": "The same, in JSON.", "properties": info},
    });
    json!({
        "type": "object",
        "required": ["code", "message"],
        "properties": {
            "code": text("The gRPC code, such as resource_exhausted."),
            "message": text("For people."),
            "details": {"type": "array", "items": {"type": "object", "properties": detail}},
        },
    })
}
