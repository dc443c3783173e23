; Launches one kernel. words[0] is the stream. Then come the kernel's parameters of one word, and
; a description of each of its tensor maps.

%Context = type {ptr, ptr, i64, i64, i32, i32, i32, i32, ptr}  ; CUcontext, CUfunction, words, maps, blocks,
                                                               ; threads, shared bytes, attributes: count, array
%Config = type {i32, i32, i32, i32, i32, i32, i32, ptr, ptr, i32}  ; CUlaunchConfig
%Description = type {i64, i64, i64, i64, [5 x i64], [4 x i64], [6 x i32]}  ; buffer, offset in bytes, bytes of an
                                                               ; element, rank, extents, strides in bytes, box
%TensorMap = type [16 x i64]

@unit_steps = private constant [5 x i32] [i32 1, i32 1, i32 1, i32 1, i32 1]

declare i32 @cuLaunchKernelEx(ptr, ptr, ptr, ptr)
declare i32 @cuTensorMapEncodeTiled(ptr, i32, i32, ptr, ptr, ptr, ptr, ptr, i32, i32, i32, i32)
declare i32 @cuCtxGetCurrent(ptr)
declare i32 @cuCtxPushCurrent_v2(ptr)
declare i32 @cuCtxPopCurrent_v2(ptr)

define private i32 @encode(ptr %map, ptr %description, ptr %words) {
  %fields = load {i64, i64, i64, i64}, ptr %description
  %buffer = extractvalue {i64, i64, i64, i64} %fields, 0
  %offset = extractvalue {i64, i64, i64, i64} %fields, 1
  %bytes = extractvalue {i64, i64, i64, i64} %fields, 2
  %dims = extractvalue {i64, i64, i64, i64} %fields, 3
  %base.at = getelementptr i64, ptr %words, i64 %buffer
  %base = load ptr, ptr %base.at
  %first = getelementptr i8, ptr %base, i64 %offset
  %narrow = trunc i64 %bytes to i32
  %type = lshr i32 %narrow, 1  ; The unsigned integers of 1, 2 and 4 bytes are types 0, 1 and 2.
  %rank = trunc i64 %dims to i32
  %extents = getelementptr %Description, ptr %description, i64 0, i32 4
  %strides = getelementptr %Description, ptr %description, i64 0, i32 5
  %box = getelementptr %Description, ptr %description, i64 0, i32 6
  ; No interleaving, the 128-byte swizzle, 256 bytes at a time into L2, and zeros beyond the extents.
  %status = call i32 @cuTensorMapEncodeTiled(ptr %map, i32 %type, i32 %rank, ptr %first, ptr %extents,
                                             ptr %strides, ptr %box, ptr @unit_steps, i32 0, i32 3, i32 3, i32 0)
  ret i32 %status
}

define private i32 @launch(ptr %at, ptr %given) {
start:
  %context = load %Context, ptr %at
  %function = extractvalue %Context %context, 1
  %count = extractvalue %Context %context, 2
  %map_count = extractvalue %Context %context, 3
  %blocks = extractvalue %Context %context, 4
  %threads = extractvalue %Context %context, 5
  %shared = extractvalue %Context %context, 6
  %attribute_count = extractvalue %Context %context, 7
  %attributes = extractvalue %Context %context, 8
  %stream = load ptr, ptr %given
  %c0 = insertvalue %Config {i32 1, i32 1, i32 1, i32 1, i32 1, i32 1, i32 0, ptr null, ptr null, i32 0}, i32 %blocks, 0
  %c1 = insertvalue %Config %c0, i32 %threads, 3
  %c2 = insertvalue %Config %c1, i32 %shared, 6
  %c3 = insertvalue %Config %c2, ptr %stream, 7
  %c4 = insertvalue %Config %c3, ptr %attributes, 8
  %c5 = insertvalue %Config %c4, i32 %attribute_count, 9
  %config = alloca %Config
  store %Config %c5, ptr %config
  %words = getelementptr i64, ptr %given, i64 1
  %descriptions = getelementptr i64, ptr %words, i64 %count
  %total = add i64 %count, %map_count
  %parameters = alloca ptr, i64 %total
  %maps = alloca %TensorMap, i64 %map_count, align 128
  br label %next

next:
  %i = phi i64 [0, %start], [%i.next, %word], [%i.next, %tensor_map]
  %i.next = add i64 %i, 1
  %parameter = getelementptr ptr, ptr %parameters, i64 %i
  %is_word = icmp slt i64 %i, %count
  br i1 %is_word, label %word, label %rest

word:
  %word.at = getelementptr i64, ptr %words, i64 %i
  store ptr %word.at, ptr %parameter
  br label %next

rest:
  %is_map = icmp slt i64 %i, %total
  br i1 %is_map, label %tensor_map, label %run

tensor_map:
  %j = sub i64 %i, %count
  %map = getelementptr %TensorMap, ptr %maps, i64 %j
  %description = getelementptr %Description, ptr %descriptions, i64 %j
  store ptr %map, ptr %parameter
  %encoded = call i32 @encode(ptr %map, ptr %description, ptr %words)
  %is_encoded = icmp eq i32 %encoded, 0
  br i1 %is_encoded, label %next, label %refused

refused:
  ret i32 %encoded

run:
  %status = call i32 @cuLaunchKernelEx(ptr %config, ptr %function, ptr %parameters, ptr null)
  ret i32 %status
}

define i32 @entry(ptr %at, ptr %words) {
start:  ; A new thread has no context, and another device may be current.
  %device = load ptr, ptr %at
  %current.at = alloca ptr
  store ptr null, ptr %current.at
  call i32 @cuCtxGetCurrent(ptr %current.at)
  %current = load ptr, ptr %current.at
  %is_current = icmp eq ptr %current, %device
  br i1 %is_current, label %stay, label %visit

stay:
  %status = call i32 @launch(ptr %at, ptr %words)
  ret i32 %status

visit:
  call i32 @cuCtxPushCurrent_v2(ptr %device)
  %visited = call i32 @launch(ptr %at, ptr %words)
  call i32 @cuCtxPopCurrent_v2(ptr %current.at)
  ret i32 %visited
}
