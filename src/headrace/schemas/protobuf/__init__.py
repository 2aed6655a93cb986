"""The Protobuf format. Only `schemas.supported` imports it.

format         `ProtobufFormat`
source         finds imports, fields and protovalidate's options in `.proto` text
imports        the files that a schema needs: the workspace's, the registry's and the bundled ones
compiler       runs the Protobuf compiler on those files, and gives descriptors
parsing        a descriptor to the type model
printer        a descriptor as `.proto` text
declaration    the type model as `.proto` text
derived        masked and pair schemas
compatibility  the rules of compatibility
"""
