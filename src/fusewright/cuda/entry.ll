; Launches one kernel. words[0] is the stream and the rest are the kernel's parameters.

%Context = type {ptr, ptr, i64, i32, i32, i32, i32, ptr}  ; CUcontext, CUfunction, parameters, blocks,
                                                          ; threads, shared bytes, attributes: count, array
%Config = type {i32, i32, i32, i32, i32, i32, i32, ptr, ptr, i32}  ; CUlaunchConfig

declare i32 @cuLaunchKernelEx(ptr, ptr, ptr, ptr)
declare i32 @cuCtxGetCurrent(ptr)
declare i32 @cuCtxPushCurrent_v2(ptr)
declare i32 @cuCtxPopCurrent_v2(ptr)

define i32 @entry(ptr %at, ptr %words) {
start:
  %context = load %Context, ptr %at
  %device = extractvalue %Context %context, 0
  %function = extractvalue %Context %context, 1
  %count = extractvalue %Context %context, 2
  %blocks = extractvalue %Context %context, 3
  %threads = extractvalue %Context %context, 4
  %shared = extractvalue %Context %context, 5
  %attribute_count = extractvalue %Context %context, 6
  %attributes = extractvalue %Context %context, 7
  %stream = load ptr, ptr %words
  %c0 = insertvalue %Config {i32 1, i32 1, i32 1, i32 1, i32 1, i32 1, i32 0, ptr null, ptr null, i32 0}, i32 %blocks, 0
  %c1 = insertvalue %Config %c0, i32 %threads, 3
  %c2 = insertvalue %Config %c1, i32 %shared, 6
  %c3 = insertvalue %Config %c2, ptr %stream, 7
  %c4 = insertvalue %Config %c3, ptr %attributes, 8
  %c5 = insertvalue %Config %c4, i32 %attribute_count, 9
  %config = alloca %Config
  store %Config %c5, ptr %config
  %current.at = alloca ptr
  %parameters = alloca ptr, i64 %count
  br label %point

point:
  %i = phi i64 [0, %start], [%next, %point]
  %next = add i64 %i, 1
  %word = getelementptr i64, ptr %words, i64 %next
  %parameter = getelementptr ptr, ptr %parameters, i64 %i
  store ptr %word, ptr %parameter
  %more = icmp slt i64 %next, %count
  br i1 %more, label %point, label %inspect

inspect:  ; A new thread has no context, and another device may be current.
  store ptr null, ptr %current.at
  call i32 @cuCtxGetCurrent(ptr %current.at)
  %current = load ptr, ptr %current.at
  %is_current = icmp eq ptr %current, %device
  br i1 %is_current, label %launch, label %visit

launch:
  %status = call i32 @cuLaunchKernelEx(ptr %config, ptr %function, ptr %parameters, ptr null)
  ret i32 %status

visit:
  call i32 @cuCtxPushCurrent_v2(ptr %device)
  %visited = call i32 @cuLaunchKernelEx(ptr %config, ptr %function, ptr %parameters, ptr null)
  call i32 @cuCtxPopCurrent_v2(ptr %current.at)
  ret i32 %visited
}
