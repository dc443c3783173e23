; The entry of every CPU kernel. It gives each of PyTorch's threads one contiguous range of blocks.

; kernel, blocks, the most threads worth waking, scratch bytes, whether to release the GIL
%Launch = type { ptr, i64, i64, i64, i64 }
; launch, words, status
%Job = type { ptr, ptr, i32 }

@may_use_threads = external global i32

declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
declare i32 @torch_get_num_threads()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyMem_RawMalloc(i64)
declare void @PyMem_RawFree(ptr)

define i32 @enter(ptr %launch, ptr %words) nounwind {
start:
  %job = alloca %Job
  %blocks.at = getelementptr %Launch, ptr %launch, i64 0, i32 1
  %blocks = load i64, ptr %blocks.at
  %is_long.at = getelementptr %Launch, ptr %launch, i64 0, i32 4
  %is_long.word = load i64, ptr %is_long.at
  %is_long = icmp ne i64 %is_long.word, 0
  br i1 %is_long, label %long, label %short

short:
  %short.status = call i32 @run(ptr %launch, ptr %words, i64 0, i64 %blocks)
  ret i32 %short.status

long:
  %python = call ptr @PyEval_SaveThread()
  %permission = load i32, ptr @may_use_threads
  %may = icmp ne i32 %permission, 0
  br i1 %may, label %count, label %alone

count:
  %available = call i32 @torch_get_num_threads()
  %useful.at = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %useful = load i64, ptr %useful.at
  %several_available = icmp sgt i32 %available, 1
  %several_useful = icmp sgt i64 %useful, 1
  %several = and i1 %several_available, %several_useful
  br i1 %several, label %together, label %alone

alone:
  %alone.status = call i32 @run(ptr %launch, ptr %words, i64 0, i64 %blocks)
  br label %finish

together:
  store ptr %launch, ptr %job
  %words.at = getelementptr %Job, ptr %job, i64 0, i32 1
  store ptr %words, ptr %words.at
  %status.at = getelementptr %Job, ptr %job, i64 0, i32 2
  store i32 0, ptr %status.at
  ; Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
  call void @GOMP_parallel(ptr @work, ptr %job, i32 %available, i32 0)
  %together.status = load i32, ptr %status.at
  br label %finish

finish:
  %status = phi i32 [%alone.status, %alone], [%together.status, %together]
  call void @PyEval_RestoreThread(ptr %python)
  ret i32 %status
}

define internal void @work(ptr %job) nounwind {
start:
  %launch = load ptr, ptr %job
  %words.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %words = load ptr, ptr %words.at
  %blocks.at = getelementptr %Launch, ptr %launch, i64 0, i32 1
  %blocks = load i64, ptr %blocks.at
  %useful.at = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %useful = load i64, ptr %useful.at
  %team.narrow = call i32 @omp_get_num_threads()
  %team = zext i32 %team.narrow to i64
  %thread.narrow = call i32 @omp_get_thread_num()
  %thread = zext i32 %thread.narrow to i64
  %threads = call i64 @llvm.umin.i64(i64 %team, i64 %useful)
  %takes_part = icmp ult i64 %thread, %threads
  br i1 %takes_part, label %share, label %done

share:
  %low = mul i64 %blocks, %thread
  %high = add i64 %low, %blocks
  %first = udiv i64 %low, %threads
  %last = udiv i64 %high, %threads
  %status = call i32 @run(ptr %launch, ptr %words, i64 %first, i64 %last)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done

report:
  %status.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %ignored = atomicrmw umax ptr %status.at, i32 %status monotonic
  br label %done

done:
  ret void
}

; Small scratch is on the stack. Returns -1 if the heap has no room for a large one.
define internal i32 @run(ptr %launch, ptr %words, i64 %first, i64 %last) nounwind
    "probe-stack"="inline-asm" {
start:
  %kernel = load ptr, ptr %launch
  %bytes.at = getelementptr %Launch, ptr %launch, i64 0, i32 3
  %bytes = load i64, ptr %bytes.at
  %is_small = icmp ule i64 %bytes, 16384
  br i1 %is_small, label %stack, label %heap

stack:
  %small = alloca i8, i64 %bytes, align 64
  %stack.status = call i32 %kernel(ptr %words, i64 %first, i64 %last, ptr %small)
  ret i32 %stack.status

heap:
  %padded = add i64 %bytes, 63
  %large = call ptr @PyMem_RawMalloc(i64 %padded)
  %is_refused = icmp eq ptr %large, null
  br i1 %is_refused, label %refused, label %granted

refused:
  ret i32 -1

granted:
  %past = getelementptr i8, ptr %large, i64 63
  %aligned = call ptr @llvm.ptrmask.p0.i64(ptr %past, i64 -64)
  %heap.status = call i32 %kernel(ptr %words, i64 %first, i64 %last, ptr %aligned)
  call void @PyMem_RawFree(ptr %large)
  ret i32 %heap.status
}
